"""Runs CUDA kernels on the CPU: their own source, launched by their own launchers, under the compiler's sanitizers.

That finds wrong indices, accesses that are out of bounds or misaligned, missing barriers, and results that depend on
the order of threads. It says nothing of speed, or of what the GPU's own compiler makes of a kernel.
"""

import hashlib
import os
import re
import shutil
import subprocess
from importlib import resources
from itertools import groupby
from pathlib import Path

import numpy as np

from mirrored import config
from mirrored.backends.cuda import generated, planning
from mirrored.backends.cuda.launches import COUNTER_BYTES, Target, pack
from mirrored.compiler.program import ALIGNMENT, aligned

COMPILER = shutil.which("g++")
_OPTIONS = "-std=c++17 -w -ffp-contract=off -fsanitize=address,alignment,bounds -fno-sanitize-recover=all".split()  # noqa: SIM905
_BASE = 0x2000_0000_0000  # an address that AddressSanitizer leaves to the program
_GAP = 1 << 16  # between buffers
_UNSET = 0xFF  # as a float of any size, NaN
_PTX = re.compile(r'asm(?: volatile)?\("(?:\{ \.reg [^;]*; )?([\w.:]*)[^"]*"(?:\s*"[^"]*")*(.*?)\);', re.DOTALL)
_PTX_OPERAND = re.compile(r'"[=+]?\w"(\((?:[^()]|\([^()]*\))*\))')
_WGMMA = (resources.files("mirrored.backends.cuda") / "kernels" / "wgmma.cuh").read_text()
_DYNAMIC_SHARED = "extern __shared__ __align__(128) char dynamic_bytes[];"
KERNEL = re.compile(r"^KERNEL (?:__launch_bounds__\(.*?\) )?(?:IN_CLUSTERS )?(\w+)", re.MULTILINE)


class KernelFaultError(AssertionError):
    pass


def _as_call(ptx):
    """A call of the function that is named after this instruction, on its results and then its operands."""
    operands = _PTX_OPERAND.findall(ptx[2])
    return f"{re.sub('[.:]+', '_', ptx[1])}({', '.join(operands)});"


class Emulator:
    def __init__(self, folder, capability=(7, 5)):
        """Compiled kernels are kept in `folder`. They take the branches of a card of that compute capability."""
        self.folder, self.capability, self.launched = folder, capability, set()

    def bind(self, instruction, program, blocks):
        """As the NumPy back end's `bind`, by the kernels that a GPU would run if it had no library for it."""

        def bytes_of(buffer):
            (home, offset), (start, stop) = program.locate(buffer), buffer.span()
            return blocks[buffer.replica, home][offset + start : offset + stop]

        def launches(address):
            work = planning._work(instruction, address, lambda _: None, Target(self.capability, config.current().tf32))
            return work if isinstance(work, list) else list(generated.pointwise([work]))

        buffers = [buffer for buffer, _ in instruction.accesses()]
        return lambda: self.run(launches, {buffer: bytes_of(buffer) for buffer in buffers}, instruction.outputs)

    def run(self, plan, contents, outputs):
        """`plan(address)` gives launches. `contents` has each buffer's bytes, and those of `outputs` are updated."""
        starts, end = {}, _GAP
        for buffer, data in contents.items():
            starts[buffer] = end + buffer.span()[0] % ALIGNMENT
            end = aligned(starts[buffer] + data.size) + _GAP
        launches = plan(lambda buffer: _BASE + starts[buffer] + buffer.offset - buffer.span()[0])
        scratch = end, COUNTER_BYTES + max(launch.scratch_bytes for launch in launches)
        before = np.full(sum(scratch) + _GAP, _UNSET, "uint8")
        before[end : end + COUNTER_BYTES] = 0
        for buffer, data in contents.items():
            before[starts[buffer] : starts[buffer] + data.size] = data
        regions = [*((starts[buffer], data.size) for buffer, data in contents.items()), scratch]
        one, other = (self._launch(launches, before, regions, backwards) for backwards in (False, True))
        if not np.array_equal(one[:end], other[:end]):
            raise KernelFaultError(f"The result of {launches[-1].name} depends on the order of its threads.")
        for buffer in filter(contents.__contains__, outputs):
            # Only what has changed, since the spans of strided results overlap.
            place = slice(starts[buffer], starts[buffer] + contents[buffer].size)
            np.copyto(contents[buffer], one[place], where=one[place] != before[place])

    def _launch(self, launches, memory, regions, backwards):
        """The memory afterwards. The last of the regions is the scratch memory."""
        memory.tofile(file := self.folder / "memory")
        header = pack(_BASE, memory.size, len(regions), *(n for start, size in regions for n in (_BASE + start, size)))
        for source, group in groupby(launches, lambda launch: launch.source):
            names, own = KERNEL.findall(source), list(group)
            script = header + pack(_BASE + regions[-1][0], backwards, len(own))
            for launch in own:
                zeroed = launch.scratch_bytes * launch.zeroes_scratch
                script += pack(names.index(launch.name), *launch.grid, *launch.block, launch.shared_bytes, zeroed)
                script += pack(len(launch.args)) + launch.args
                self.launched.add(launch.name)
            options = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0"}
            ran = subprocess.run([self._compiled(source), file], input=script, capture_output=True, env=options)
            if ran.returncode:
                raise KernelFaultError(f"{[launch.name for launch in own]}: {ran.stderr.decode()[:1500]}")
        return np.fromfile(file, "uint8")

    def _compiled(self, source):
        source = source.replace(_DYNAMIC_SHARED, "char* const dynamic_bytes = emulator::shared_memory();")
        source = source.replace(_WGMMA, Path(__file__).with_name("wgmma.h").read_text())
        launchers = ", ".join(f"emulator::launch<{name}>" for name in KERNEL.findall(source))
        text = "\n".join(
            [
                "#define __CUDA_ARCH__ {}{}0".format(*self.capability),
                Path(__file__).with_name("cuda.h").read_text(),
                Path(__file__).with_name("mma.h").read_text(),
                Path(__file__).with_name("cluster.h").read_text(),
                _PTX.sub(_as_call, source),
                Path(__file__).with_name("main.h").read_text(),
                f"static void (*const launchers[])(size_t) = {{{launchers}}};",
                "int main(int, char** arguments) { emulator::run(arguments[1], launchers); }",
            ]
        )
        program = self.folder / hashlib.sha256(text.encode()).hexdigest()[:24]
        if not program.exists():
            subprocess.run([COMPILER, *_OPTIONS, "-x", "c++", "-", "-o", program], input=text.encode(), check=True)
        return program
