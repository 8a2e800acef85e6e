"""Keeping the workers of a cluster in sync as they run a model: the same calls, the same variables, the same stop."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from mirrored import config, tree
from mirrored.backends import spans
from mirrored.cluster.process_group import ProcessGroup
from mirrored.cluster.transport import named
from mirrored.distribute import published_shards, sharing
from mirrored.runtime.step import Step
from mirrored.runtime.storage import Storage
from mirrored.saving import structure
from mirrored.training.data.array_feed import ArrayFeed
from mirrored.training.data.feed import Batch, Feed
from mirrored.training.loop.polling import ErrorPoller

_SAMPLED_ROWS, _SAMPLED_NUMBERS = 4, 64


@contextmanager
def running(group: ProcessGroup, model: Any, method: str, arguments: Mapping[str, object]) -> Iterator[None]:
    """Wrap a call that all workers make. It starts from the chief's variables, and fails or returns on all alike."""
    with group.together():
        if group.size > 1:
            group.barrier(
                f"starting `{method}`",
                {f"`{name}`": value for name, value in arguments.items()} | {"`set_tf32`": config.current().tf32},
            )
            if method == "fit":
                sharing.share_seeds(group, global_ones=False)
            published_shards.withdraw_unused(group)
            _share_variables(group, model, only_chiefs=True)
        yield
        if group.size > 1:
            _share_variables(group, model)


def settle(group: ProcessGroup, model: Any) -> None:
    """Between epochs, give all workers the changes that any worker's callbacks made to variables or `stop_training`."""
    if group.size > 1:
        model.stop_training = bool(group.barrier("between epochs", payload=bool(model.stop_training)))
        _share_variables(group, model)


def _share_variables(group: ProcessGroup, model: Any, only_chiefs: bool = False) -> None:
    variables = [*model.weights, *(v for each in structure.optimizers(model).values() for v in each.variables)]
    storages: list[Storage] = [variable.storage for variable in variables]
    form = hashlib.blake2b(repr([(each.shape, each.dtype) for each in storages]).encode()).digest()
    payloads = group.barrier("comparing variables", payload=(form, sharing.changed(storages)))
    changes = {rank: numbers for rank, (_, numbers) in payloads.items()}
    if only_chiefs:
        changes = {0: sorted({number for numbers in changes.values() for number in numbers})}
    if all(other == form for other, _ in payloads.values()):  # otherwise the first step builds the rest, or raises
        sharing.share(group, storages, changes)


def agree_on_data(feed: Feed, steps: int | None) -> None:
    """Check that all workers have data of the same size, and warn if samples of their arrays differ."""
    if (group := feed.backend.group).size == 1:
        return
    facts = {
        "the number of rows": feed.rows,
        "`batch_size`": feed.batch_size,
        "the number of batches": feed.steps,
        "the number of steps": steps,
    }
    samples = group.barrier("comparing the data", facts, _sample(feed) if isinstance(feed, ArrayFeed) else None)
    if not isinstance(feed, ArrayFeed):
        sharing.share_seeds(group)  # so that sources which shuffle themselves make the same batches
    elif group.is_chief and (others := [rank for rank, sample in samples.items() if sample != samples[0]]):
        warnings.warn(
            f"The data of {named(others)} are not the chief's. Each worker takes its own rows, so give them all the "
            "same arrays: do not shard them, and seed any shuffling or splitting.",
            stacklevel=5,
        )


def _sample(feed: ArrayFeed) -> bytes:
    rows = np.linspace(0, feed.rows - 1, _SAMPLED_ROWS).astype(int)
    arrays = [field.values for field in feed.data.fields if isinstance(field.values, np.ndarray)]
    picked = (array[row : row + 1].flat[:_SAMPLED_NUMBERS].tobytes() for array in arrays for row in rows)
    return hashlib.blake2b(b"".join(picked), digest_size=8).digest()


class _Status(NamedTuple):
    """What a worker tells the others before a step."""

    changed: list[int]  # the variables that it has assigned
    is_new: bool  # whether the step has yet to run
    must_look_ahead: bool
    is_timed: bool
    ended: bool


def describe(tensors: Any) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in tree.flatten(tensors))


def agree_on_step(step: Step, doing: str, facts: Mapping[str, object], ended: bool = False) -> list[_Status]:
    """Check that all workers are about to run the same step, and sync its variables, unless one has `ended`."""
    group = step.backend.group
    is_timed = spans.recorder.get() is not None
    own = _Status(sharing.changed(step.state), not step.has_run, step.must_look_ahead, is_timed, ended)
    statuses: dict[int, _Status] = group.barrier(
        doing, {**facts, "the model": step.fingerprint}, own if any(own) else None
    )
    if not any(each.ended for each in statuses.values()):
        sharing.share(group, step.state, {rank: each.changed for rank, each in statuses.items()})
        sharing.collect_sums(step)
        if any(each.must_look_ahead or each.changed for each in statuses.values()):
            step.look_ahead()
        if step.has_run and any(each.is_new for each in statuses.values()):
            with group.transport.committed():
                step.reload()  # NCCL's graphs must be captured together
        if any(each.is_new for each in statuses.values()):
            published_shards.publish(step)
    return list(statuses.values())


def run(step: Step) -> None:
    """Launch a step. With several workers, a failure here ends the job, since the others wait for its collectives."""
    with step.backend.group.transport.committed() if step.backend.group.size > 1 else nullcontext():
        step.run()


class Lockstep:
    """Syncs the workers during one pass. Their hosts have a barrier around each launch, and the devices do not wait."""

    def __init__(self, poller: ErrorPoller, flag: str) -> None:
        self._poller, self._group, self._model = poller, poller.feed.backend.group, poller.programs.model
        self._flags = dict.fromkeys([flag, "stop_training"])
        self._doing = f"at a {poller.mode} step"

    def before_step(self, batch: Batch, step: Step) -> None:
        statuses = agree_on_step(step, self._doing, {"the next batch": describe(batch.specs)}, self._poller.ended)
        if any(each.ended for each in statuses):
            self._poller.poll()
            return
        self._step, self._must_time = step, spans.recorder.get() is None and any(each.is_timed for each in statuses)
        if len(batch.rows) == 1:  # every worker computes this row, so it must be the very same
            step.write_inputs(self._group.from_chief(self._doing, lambda: tree.flatten(batch.data.take(batch.rows))))

    def run(self) -> None:
        """Launch the step. If one worker times it, all must, since timing uses a separate CUDA graph."""
        with spans.recording([]) if self._must_time else nullcontext():
            run(self._step)

    def after_step(self) -> None:
        raised = [flag for flag in self._flags if getattr(self._model, flag)] + ["ended"] * self._poller.ended
        for flag in {flag for flags in self._group.barrier("after a step", payload=raised).values() for flag in flags}:
            if flag == "ended":  # one worker has read an error that is on every device
                self._poller.poll()
            else:
                setattr(self._model, flag, True)

    def after_batches(self) -> None:
        self._group.barrier(self._doing, {"the next batch": "none left"})
