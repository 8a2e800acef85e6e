"""The process that runs jobs."""

import contextlib
import fcntl
import gc
import os
import secrets
import signal
import sys
import threading
import time
from contextvars import Context
from multiprocessing.connection import Connection

from mirrored import config, seeds
from mirrored.devices import cards, claims, discovery, memory
from mirrored.devices.device import api_of
from mirrored.experiments.messages import Reply, Request
from mirrored.utils import clear_session

_WATCH_SECONDS = 0.25


def main(channel: int, lifeline: int, parent: int) -> None:
    _end_with(parent, lifeline)
    os.set_inheritable(channel, False)
    connection, environment = Connection(channel), dict(os.environ)
    _reset(environment)
    if environment["CUDA_VISIBLE_DEVICES"]:
        cards.usable_gpus()  # starts the driver, so that the first job need not wait for that
    gc.freeze()
    with contextlib.suppress(EOFError, ConnectionError):
        connection.send("ready")
        while _serve(connection):
            _reset(environment)
            _return_memory()


def _serve(connection: Connection) -> bool:
    """Run one job. Returns whether another may follow."""
    if (request := Request.receive(connection)) is None:
        return False
    reply, is_sound = Context().run(_run, request), True
    try:
        discovery.synchronize()
    except Exception as error:  # after a CUDA fault, every later call in this process would fail
        reply, is_sound = reply if reply.traceback else Reply.of_error(error), False
    connection.send((reply, is_sound))
    return is_sound


def _run(request: Request) -> Reply:
    try:
        os.chdir(request.folder)
        sys.path[:] = request.path
        result = request.load()()
        discovery.synchronize()  # CuPy arrays in the result may be unfinished, on any stream
        return Reply.of_result(result)
    except BaseException as error:
        return Reply.of_error(error)


def _reset(environment: dict[str, str]) -> None:
    """Undo whatever settings the last job made."""
    if os.environ != environment:
        os.environ.clear()
        os.environ.update(environment)
    clear_session(free_memory=False)
    seeds.set_random_seed(secrets.randbits(32))
    config.set_tf32(config.Settings.tf32)
    config.set_autotune(config.Settings.autotune)
    config.set_image_data_format(config.Settings.image_data_format)
    claims.release_all()
    discovery.set_visible_devices(None)
    memory.lift_limits()


def _return_memory() -> None:
    memory.collect_deleted_models()
    for gpu in cards.gpus_in_use():
        api_of(gpu).release_memory(gpu)


def _end_with(parent: int, lifeline: int) -> None:
    """Make sure that this process and its children die when the parent does."""
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel signals when the pipe's other end closes, even if a job never releases the GIL.
        with contextlib.suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:  # for other systems, and for a parent whose forked children keep the pipe open
        while os.getppid() == parent:
            time.sleep(_WATCH_SECONDS)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
