"""Mirroring a model across processes, on one machine or on many."""

import os
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from mirrored.cluster import joining
from mirrored.cluster.process_group import ProcessGroup
from mirrored.devices import balancing, claims
from mirrored.devices.device import Device, Placement
from mirrored.distribute import allotment, sharing, unscoped, worker_collectives
from mirrored.distribute.strategy import MirroredStrategy


class MultiWorkerMirroredStrategy(MirroredStrategy):
    """`MirroredStrategy` across processes, on one machine or many. Start the script with `mpiexec` or `srun`.

    Each process is a worker with one replica. All workers must make the same calls to `fit`, `evaluate` and `predict`,
    and pass all the data: each takes its own rows of every batch. Worker 0, the chief, prints and writes the files.
    Without a launcher there is one worker, so the same script also runs alone.

    - `devices`: the devices that the workers of a node share out, one each. The default is the GPUs that they see, or
      the CPU if there are none.
    - `all_reduce`: NCCL or MPI chooses the algorithm. "host" turns off NCCL's peer copies, if NCCL has not started yet.
    - `timeout`: the job ends if a worker keeps the others waiting for this many seconds.

    The other arguments are those of `MirroredStrategy`.

    ```pycon
    >>> strategy = mirrored.MultiWorkerMirroredStrategy(["cpu"])  # leave out the list to use GPUs
    >>> with strategy:
    ...     model = mirrored.Sequential([mirrored.Input((4,)), layers.Dense(1)])
    ...     model.compile("sgd", "mse")
    ...     history = model.fit(np.ones((32, 4)), np.ones(32), batch_size=16, verbose=0)
    >>> strategy.rank, strategy.num_workers  # under `mpiexec -n 4`, (0, 4) to (3, 4)
    (0, 1)

    ```
    """

    def __init__(
        self,
        devices: Iterable[Device | int | str] | None = None,
        *,
        all_reduce: str = "auto",
        gradient_dtype: str | None = None,
        sync_batch_norm: bool = True,
        shard_weights: bool | str = "auto",
        recompute: bool | str = "auto",
        batch_split: str | Iterable[float] = "auto",
        timeout: float = 600,
    ) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, Real) or not timeout > 0:
            raise ValueError(f"`timeout` must be a number of seconds, more than zero, but got {timeout!r}.")
        self._group: ProcessGroup = joining.join(float(timeout))
        with self._group.together():
            super().__init__(
                devices,
                all_reduce=all_reduce,
                gradient_dtype=gradient_dtype,
                sync_batch_norm=sync_batch_norm,
                shard_weights=shard_weights,
                recompute=recompute,
                batch_split=batch_split,
            )
            sharing.share_seeds(self._group)

    def _count_replicas(self, offered: tuple[Device, ...]) -> int:
        return self._group.size

    def _take(self, offered: tuple[Device, ...], were_named: bool) -> tuple[Device, ...]:
        options = {
            "`gradient_dtype`": self._gradient_dtype,
            "`sync_batch_norm`": self._sync_batch_norm,
            **{f"`{name}`": value for name, value in self._savings.items()},
            "`batch_split`": self._batch_split,
            "the kind of device": offered[0].kind,
        }
        offers = list(self._group.barrier("making the strategy", options, allotment.offer(offered)).values())
        chosen, self._topology = allotment.share_out(offers), None
        if self._group.size > 1:
            if isinstance(self._batch_split, str):
                self._batch_split = allotment.shares(offers, chosen) if self._sync_batch_norm else balancing.EVEN
            self._topology = allotment.topology(offers, chosen, self.rank, self._batch_split)
            unscoped.reserve(chosen[self.rank])
            if self._all_reduce == "host":
                os.environ["NCCL_P2P_DISABLE"] = "1"  # which NCCL reads once, when it starts
        claims.warn_if_taken([chosen[self.rank]], claims.claimant, stacklevel=5)
        return (chosen[self.rank],)

    @property
    def rank(self) -> int:
        """This worker's number, from 0."""
        return self._group.rank

    @property
    def num_workers(self) -> int:
        """The number of processes in the job."""
        return self._group.size

    @property
    def is_chief(self) -> bool:
        """Whether this is worker 0, which prints and writes the files."""
        return self._group.is_chief

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas that each batch is split across: one for each worker."""
        return self._group.size

    def all_reduce(self, arrays: Sequence[Any]) -> list[Any]:
        """Sum an array over all workers, which must all call this.

        A worker has one replica, so `arrays` and the result are lists of one array.
        """
        if self._group.size == 1:
            return super().all_reduce(arrays)
        return worker_collectives.all_reduce(self._placement, arrays)

    def broadcast(self, array: Any) -> list[Any]:
        """Return a list of one copy of the chief's array. All workers must call this, with any array."""
        if self._group.size == 1:
            return super().broadcast(array)
        return worker_collectives.broadcast(self._placement, array)

    @property
    def _placement(self) -> Placement:
        return super()._placement._replace(group=self._group, topology=self._topology)

    def __repr__(self) -> str:
        return f"<MultiWorkerMirroredStrategy: worker {self.rank} of {self.num_workers}, on {self.devices[0].name}>"
