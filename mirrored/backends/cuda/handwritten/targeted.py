"""The handwritten kernels whose launches depend on the card, as those on tensor cores do."""

from collections.abc import Callable, Iterator

from mirrored.backends.cuda.handwritten import attention, conv_tiles, filter_tiles, recurrence
from mirrored.backends.cuda.launches import Address, KernelLaunch, Target
from mirrored.compiler.program import Instruction
from mirrored.graph.tensor import Node

LAUNCHERS: dict[str, Callable[[Instruction, Address, Target], Iterator[KernelLaunch]]] = {
    **dict.fromkeys(("attention", "attention_grad"), attention.attention),
    **dict.fromkeys(("conv", "conv_input_grad"), conv_tiles.conv),
    "conv_filter_grad": filter_tiles.conv_filter_grad,
    **dict.fromkeys(("recurrence", "recurrence_grad"), recurrence.recurrence),
}
# For each of those: whether it can run a node on a card of some compute capability.
_FITS: dict[str, Callable[[Node, tuple[int, int]], bool]] = {
    **dict.fromkeys(("attention", "attention_grad"), attention.fits),
    **dict.fromkeys(("recurrence", "recurrence_grad"), recurrence.has_kernel),
}
# For those that a library has too: whether ours is the quicker for an instruction.
_BEATS_LIBRARY: dict[str, Callable[[Instruction, tuple[int, int]], bool]] = {
    **dict.fromkeys(("conv", "conv_input_grad"), conv_tiles.beats_library),
    "conv_filter_grad": filter_tiles.beats_library,
}


def beats_library(instruction: Instruction, capability: tuple[int, int]) -> bool:
    """Whether our kernel is quicker than the library's for this instruction."""
    return instruction.op in _BEATS_LIBRARY and _BEATS_LIBRARY[instruction.op](instruction, capability)


def has_kernel(node: Node, capability: tuple[int, int]) -> bool:
    return node.op.name in _FITS and _FITS[node.op.name](node, capability)
