"""The handwritten kernels whose launches depend on the card, as those on tensor cores do."""

from collections.abc import Callable, Iterator

from mirrored.backends.cuda.launches import Address, KernelLaunch, Target
from mirrored.compiler.program import Instruction

LAUNCHERS: dict[str, Callable[[Instruction, Address, Target], Iterator[KernelLaunch]]] = {}
