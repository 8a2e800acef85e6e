"""The launch of `kernels/pcg.cu`."""

import struct
from collections.abc import Iterator

from mirrored.backends.cuda.launches import (
    BUSY_BLOCKS,
    Address,
    KernelLaunch,
    blocks_for,
    linear_launch,
    pack,
    source_of,
)
from mirrored.compiler.program import Instruction
from mirrored.graph.pcg import generator_at


def pcg_uniform(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    (y,), attrs, start = instruction.outputs, instruction.attrs, instruction.attrs["part"].start
    generator = generator_at(attrs["seed"], start).state["state"]
    args = pack(address(y), y.size, start % 2)
    args += b"".join(generator[field].to_bytes(16, "little") for field in ("state", "inc"))
    args += struct.pack("<2d", attrs["scale"], attrs["offset"])
    blocks = min(blocks_for(y.size // 2), 4 * BUSY_BLOCKS)  # a thread's first jump costs as much as 100 steps
    yield linear_launch(source_of("pcg.cu", T=y.dtype), "pcg_uniform", blocks, args)
