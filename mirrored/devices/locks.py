"""One lock for each card, shared by all the users of a machine.

They are POSIX record locks on empty files. The kernel drops one when its process dies, gives none to a forked
child, and says who holds it, so nothing is ever read from a file or written to one. Closing any descriptor of
a file drops its lock, and so a process never opens one that it holds.
"""

import os
import stat
import struct
import sys
import threading
from collections import Counter
from pathlib import Path

from mirrored.devices.device import Device

INHERITED = "MIRRORED_CLAIMED"  # the UUIDs of cards that a parent holds for this process
_FLOCK = struct.Struct("hhqqi4x")  # Linux's struct flock: type, whence, start, length, pid

_guard = threading.RLock()
_files: dict[str | None, int] = {}
_counts: Counter[str | None] = Counter()


def is_ours(gpu: Device) -> bool:
    """Whether this process holds the card, or its parent holds it on its behalf."""
    return gpu.uuid in _counts or gpu.uuid in os.environ.get(INHERITED, "").split(",")


def holder(gpu: Device) -> int | None:
    """The id of the other process that holds the card, if any. It is 0 if this container cannot see that process."""
    with _guard:
        if sys.platform != "linux" or is_ours(gpu):
            return None
        import fcntl

        try:
            file = _open(gpu, create=False)
        except OSError:
            return None
        try:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        finally:
            os.close(file)
    kind, *_, pid = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else max(pid, 0)


def acquire(gpu: Device) -> bool:
    """Try to lock the card, and return whether it is now held. Raises OSError if its lock file is unusable."""
    if sys.platform != "linux":
        raise NotImplementedError("Claiming GPUs needs Linux or WSL. Choose cards with `set_visible_devices` instead.")
    import fcntl

    with _guard:
        if not is_ours(gpu):
            file = _open(gpu, create=True)
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                os.close(file)
                return False
            os.utime(file)  # or a cleaner of old files might remove it while it is held
            _files[gpu.uuid] = file
        _counts[gpu.uuid] += 1
        return True


def release(gpu: Device) -> None:
    with _guard:
        _counts[gpu.uuid] -= 1
        if _counts[gpu.uuid] <= 0:
            del _counts[gpu.uuid]
            if gpu.uuid in _files:
                os.close(_files.pop(gpu.uuid))


def path_of(gpu: Device) -> Path:
    """The card's lock file. It is not under TMPDIR, which differs between users, nor in a folder that one would own."""
    return Path(os.environ.get("MIRRORED_LOCKS") or "/tmp", f"mirrored-{gpu.uuid}.lock")


def _open(gpu: Device, create: bool) -> int:
    path, flags = path_of(gpu), os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    try:
        # Linux refuses O_CREAT on another user's file in a shared folder, unless it is exclusive.
        file = os.open(path, flags | os.O_CREAT | os.O_EXCL if create else flags, 0o666)
        if create:
            os.fchmod(file, 0o666)  # whatever the umask
    except FileExistsError:
        file = os.open(path, flags)
    status = os.fstat(file)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
        os.close(file)
        raise OSError(f"{path} is not a plain file")
    return file
