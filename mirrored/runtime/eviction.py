"""Making room for a new step by unloading others, which are compiled again when they are next needed."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from mirrored.backends.base import Backend, Workspace
from mirrored.runtime.step import Step
from mirrored.runtime.storage import Mirror, Storage


def load_with_eviction(load: Callable[[], Step], workspace: Workspace, sharded: Sequence[Storage]) -> Step:
    """Call `load`, for a step that keeps the `sharded` variables in shards, and evict what is in its way.

    The workspace's other steps go if it needs their memory, or if they keep those variables whole. As a last resort,
    so do the steps of other models and functions that keep them whole.
    """
    backend = workspace.backend
    if not _whole_mirrors(sharded, backend):
        try:
            return load()
        except MemoryError:
            if not any(user.has_steps for user in workspace.users):
                raise
    for storage in sharded:
        storage.leave_whole_mirror(backend)
    workspace.clear()
    if others := {other for mirror in _whole_mirrors(sharded, backend) for other in mirror.workspaces}:
        with suppress(MemoryError):
            return load()
        for other in others:
            other.clear()
    return load()


def _whole_mirrors(storages: Sequence[Storage], backend: Backend) -> list[Mirror]:
    return [mirror for storage in storages for mirror in storage.mirrors_on(backend) if not mirror.shards]
