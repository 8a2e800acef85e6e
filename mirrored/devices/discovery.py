"""Which devices this process has chosen to see, and their names. None of this creates a CUDA context."""

import operator
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mirrored.devices import cards
from mirrored.devices.device import CPU, Device, UserStream
from mirrored.devices.state import per_process

Name = Device | int | str


@dataclass
class _Selection:
    chosen: tuple[Device, ...] | None = None  # by `set_visible_devices`
    claims: list[Any] = field(default_factory=list)  # the open claims, latest last


selection = per_process(_Selection)


def list_devices(kind: str | None = None) -> list[Device]:
    """The visible devices, as a list: the GPUs, then the CPU. This creates no CUDA context.

    `kind` is "gpu" or "cpu" to list only those.

    ```pycon
    >>> mirrored.list_devices("cpu")
    [<Device cpu>]

    ```
    """
    wanted = kind.lower() if isinstance(kind, str) else kind
    if wanted not in (None, "gpu", "cpu"):
        raise ValueError(f"kind must be 'gpu', 'cpu' or None, but got {kind!r}.")
    return [*(_visible_gpus() if wanted != "cpu" else ()), *([CPU] if wanted != "gpu" else [])]


def device(name: Name, stream: Any = None) -> Device:
    """Look up a device. Inside `with mirrored.device("gpu:1"):`, this thread's models run on that device alone.

    The block also makes it CuPy's current device and stream.

    - `name`: a GPU's number, a name such as "cpu", "gpu:1" or "/GPU:1", a UUID, or a `Device`.
    - `stream`: a CuPy or PyTorch stream of that GPU, to order mirrored's work with your own.

    ```pycon
    >>> with mirrored.device("cpu") as cpu:
    ...     cpu.name
    'cpu'

    ```
    """
    found = CPU if _means_cpu(name) else _find_gpu(name, _visible_gpus())
    return found if stream is None else replace(found, user_stream=_user_stream(stream, found))


def resolve(names: Iterable[Name]) -> tuple[Device, ...]:
    """The devices that a `devices` argument lists."""
    return tuple(map(device, _listed(names)))


def default_device() -> Device:
    """The first visible GPU, or the CPU if there is none."""
    return list_devices()[0]


def may_have_gpus() -> bool:
    """False if this process surely cannot use one. Unlike `list_devices`, it does not start CUDA."""
    if cards.libcuda() is None or not cards.has_libraries() or cards.forked_after_start():
        return False
    chosen = selection().chosen
    is_hidden = _means_cpu(os.environ.get("MIRRORED_DEVICES", "gpu") or "cpu") if chosen is None else not chosen
    return not is_hidden and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def set_visible_devices(devices: Iterable[Name] | None) -> None:
    """Use only these GPUs, of those that CUDA_VISIBLE_DEVICES allows. The GPUs keep their numbers.

    `devices` is a list of numbers, names or devices. An empty list leaves only the CPU. None goes back to
    MIRRORED_DEVICES or, if that is not set, to every card. While a claim is held, this raises RuntimeError.

    ```pycon
    >>> mirrored.set_visible_devices([])
    >>> mirrored.list_devices()
    [<Device cpu>]
    >>> mirrored.set_visible_devices(None)

    ```
    """
    if selection().claims:
        raise RuntimeError("While a claim is held, its cards are the visible ones. Choose before `claim_devices`.")
    selection().chosen = None if devices is None else _choose(_listed(devices))


def synchronize() -> None:
    """Wait for all the work that this process has queued on its GPUs. Call it before reading a clock.

    ```pycon
    >>> y = ops.matmul(ops.ones((8, 8)), ops.ones((8, 8)))
    >>> mirrored.synchronize()

    ```
    """
    for gpu in cards.gpus_in_use():
        gpu.synchronize()


def _visible_gpus() -> tuple[Device, ...]:
    claims = selection().claims
    chosen = claims[-1].devices if claims else selection().chosen
    if chosen is not None:
        if chosen and cards.forked_after_start():
            raise cards.fork_error()
        return chosen
    if (names := os.environ.get("MIRRORED_DEVICES")) is None:
        return cards.usable_gpus()
    try:
        return _choose(name for name in names.split(",") if name.strip())
    except ValueError as error:
        raise ValueError(f"MIRRORED_DEVICES is {names!r}. {error}") from None


def _choose(names: Iterable[Name]) -> tuple[Device, ...]:
    return tuple(dict.fromkeys(_find_gpu(name, cards.usable_gpus()) for name in names if not _means_cpu(name)))


def _listed(names: Iterable[Name]) -> list[Name]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"devices must be a list, such as [0, 1] or ['gpu:0'], but got {names!r}.")
    return list(names)


def _text(name: Name) -> str:
    """A device's name or UUID in lower case, without TensorFlow's "/device:" prefix."""
    if isinstance(name, Device):
        return (name.uuid or name.name).lower()
    if not isinstance(name, str) and (isinstance(name, bool) or not hasattr(name, "__index__")):
        raise TypeError(f"A device is a number, a name such as 'gpu:0' or a Device, but got {name!r}.")
    return re.sub(r"^/?(device:)?", "", name.strip().lower() if isinstance(name, str) else str(operator.index(name)))


def _means_cpu(name: Name) -> bool:
    return _text(name) in ("cpu", "cpu:0")


def _find_gpu(name: Name, gpus: Sequence[Device]) -> Device:
    text, slash, part = _text(name).partition("/")
    if text == "gpu" and gpus and not slash:
        return gpus[0]
    found = list({gpu.whole for gpu in gpus if _answers_to(gpu, text)})
    numbers = re.fullmatch(r"([1-9]\d{0,3})of(\d{1,4})", part)
    if len(found) != 1 or (slash and not (numbers and int(numbers[1]) <= int(numbers[2]))):
        known = ", ".join(each.name for each in (*gpus, CPU))
        raise ValueError(f"There is no device {name!r}. The usable devices are: {known}.")
    if isinstance(name, Device):
        return replace(name, index=found[0].index)  # it may come from a process that numbers the cards otherwise
    return replace(found[0], part=(int(numbers[1]) - 1, int(numbers[2]))) if numbers else found[0]


def _answers_to(gpu: Device, text: str) -> bool:
    """Whether `text` is the GPU's number, one of its names, or a prefix of its UUID."""
    if text.startswith(("gpu-", "mig-")):
        return len(text) > 4 and str(gpu.uuid)[4:].startswith(text[4:])
    return text in (f"gpu:{gpu.index}", str(gpu.index), f"cuda:{gpu.index}")


def _user_stream(stream: Any, on: Device) -> UserStream:
    if on.kind == "cpu":
        raise ValueError("The CPU has no streams. Leave `stream` out.")
    if hasattr(stream, "__cuda_stream__"):
        return UserStream(int(stream.__cuda_stream__()[1]), stream)
    if hasattr(stream, "cuda_stream"):
        return UserStream(int(stream.cuda_stream), stream)
    raise TypeError(f"`stream` must be a CuPy or PyTorch stream, or have `__cuda_stream__`, but got {stream!r}.")
