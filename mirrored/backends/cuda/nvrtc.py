"""Compiling kernels, with a cache on disk. This needs no GPU."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuda.bindings import nvrtc as api

from mirrored import cache
from mirrored.backends.threads import core_count

# Without fused multiply-adds, a value is the same in every kernel that recomputes it, and the same as in NumPy.
_OPTIONS = ("--std=c++17", "--fmad=false")


def compile_all(sources: Iterable[str], capability: tuple[int, int]) -> dict[str, bytes]:
    """The binary for each source, compiled in parallel or read from the cache."""
    unique = list(dict.fromkeys(sources))
    with ThreadPoolExecutor(min(16, core_count())) as pool:
        return dict(zip(unique, pool.map(lambda source: _cached(source, capability), unique), strict=True))


def oldest_capability() -> tuple[int, int]:
    """The oldest compute capability that this NVRTC can compile for."""
    return divmod(min(*_checked(api.nvrtcGetSupportedArchs())), 10)


def _cached(source: str, capability: tuple[int, int]) -> bytes:
    target = _target(capability)
    key = f"{_checked(api.nvrtcVersion())} {target} {_OPTIONS}\n{source}"
    return cache.load("kernels", key) or cache.store("kernels", key, _compile(source, target))


def _target(capability: tuple[int, int]) -> str:
    """The architecture to compile for: machine code, or PTX if the card is newer than the compiler."""
    wanted, (known,) = 10 * capability[0] + capability[1], _checked(api.nvrtcGetSupportedArchs())
    if capability < oldest_capability():
        raise RuntimeError(
            f"This CUDA version cannot compile for compute capability {capability[0]}.{capability[1]}. "
            "The cuda12 extra supports older cards than cuda13 does."
        )
    if wanted == 90:
        return "sm_90a"  # with the instructions that only Hopper has
    return f"sm_{wanted}" if wanted in known else f"compute_{max(arch for arch in known if arch < wanted)}"


def _compile(source: str, target: str) -> bytes:
    (program,) = _checked(api.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={target}")]
        if api.nvrtcCompileProgram(program, len(options), options)[0]:
            log = _fetch(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).decode()
            raise RuntimeError(f"A kernel failed to compile. This is a bug in mirrored.\n{log}")
        if target.startswith("sm_"):
            return _fetch(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
        return _fetch(program, api.nvrtcGetPTXSize, api.nvrtcGetPTX)
    finally:
        api.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(*_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}.")
    return result[1:]
