"""Letting one worker read a sharded variable or a partial sum of gradients by itself, as the chief does to save.

It requests the other workers' shards. They reply while they wait at their next barrier, between the same two steps.
"""

from dataclasses import dataclass, field
from weakref import ref

from mirrored.cluster.process_group import ProcessGroup
from mirrored.cluster.transport import Array, Note
from mirrored.devices.state import per_process
from mirrored.runtime.step import Step
from mirrored.runtime.storage import Mirror, Storage


@dataclass
class _Published:
    """This worker's shards, under keys that all workers share. A shard is kept until no worker has its variable."""

    shards: dict[Note, tuple[ref[Storage], Mirror, str]] = field(default_factory=dict)
    steps: int = 0

    def shard(self, key: Note) -> Array:
        _, mirror, dtype = self.shards[key]
        return mirror.held_by(0, dtype)


@per_process
def _published() -> _Published:
    return _Published()


def publish(step: Step) -> None:
    """Make a step's shards readable by the other workers. All must call this, before the step's first run."""
    group, published = step.backend.group, _published()
    published.steps += 1
    for number, mirror in step.divided_mirrors().items():
        mirror.key = published.steps, number
        published.shards[mirror.key] = ref(step.state[number]), mirror, step.state[number].dtype
        group.transport.answer = published.shard
    withdraw_unused(group)


def withdraw_unused(group: ProcessGroup) -> None:
    """Free the shards of variables that no worker has any more. All workers must call this."""
    if published := _published().shards:
        own = [key for key, (storage, mirror, _) in published.items() if storage() and mirror.key == key]
        used = {key for keys in group.barrier("comparing shards", payload=own).values() for key in keys}
        for key in published.keys() - used:
            del published[key]
