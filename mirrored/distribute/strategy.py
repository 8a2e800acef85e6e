"""Choosing the devices that a model is mirrored on."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from mirrored.devices import balancing, claims, discovery
from mirrored.devices.device import CPU, Device, Placement, Scope
from mirrored.distribute import collectives
from mirrored.graph import dtypes
from mirrored.omitted import omits

_ALGORITHMS = ("auto", "direct", "ring", "tree", "host", "nccl")


@omits(
    {
        "run": "Decorate the step with `mirrored.function`, and call it with the whole batch inside the strategy.",
        "reduce gather experimental_local_results": "A `mirrored.function` returns the results of the whole batch.",
        "experimental_distribute_dataset distribute_datasets_from_function": (
            "Pass whole batches to `fit` or to a `mirrored.function`, which split them among the replicas."
        ),
    }
)
class MirroredStrategy(Scope):
    """Synchronous data-parallel training on the GPUs of one machine.

    Inside `with MirroredStrategy():`, `fit`, `evaluate`, `predict` and `mirrored.function` split each batch across the
    devices. Each device runs a replica of the model, and the replicas sum their gradients, so the result is that of one
    device, up to rounding. `batch_size` is the size of the whole batch. A model that is built inside the scope also
    uses these devices after it.

    - `devices`: `Device`s, GPU numbers, or names such as "gpu:1". A device that is listed several times gets several
      replicas. The default is every visible GPU, or the CPU if there is none.
    - `all_reduce`: the algorithm that sums gradients: "direct" (all to all), "ring", "tree", "host" (no peer copies),
      or "nccl" (NVIDIA's library, which needs a whole card for each replica). "auto" chooses for each bucket of
      gradients from its size and the links.
    - `gradient_dtype`: "float16" or "bfloat16" halves the bytes of gradients that are sent. They are still summed in
      float32, except by NCCL.
    - `sync_batch_norm`: whether `BatchNormalization` takes its statistics over the whole batch. With False, each
      replica uses its own rows. That communicates less, but the result depends on the number of replicas.
    - `shard_weights`: whether each replica keeps only its own shard of the weights, gradients and optimizer state, as
      in ZeRO or FSDP. "auto" does so only if the step would not fit in memory otherwise.
    - `recompute`: whether the backward pass recomputes activations in place of storing them (gradient checkpointing).
      "auto" does so only as far as the step needs to fit. Like `shard_weights`, it trades time for memory, and does not
      change the result.
    - `batch_split`: a positive number for each replica, which is its share of each batch. "auto" splits evenly on
      identical devices, and otherwise by their nominal speeds, as far as their memory allows.

    Two replicas on the CPU stand in for two GPUs here:

    ```pycon
    >>> strategy = mirrored.MirroredStrategy(["cpu", "cpu"])
    >>> with strategy:
    ...     model = mirrored.Sequential([mirrored.Input((4,)), layers.Dense(1)])
    ...     model.compile("sgd", "mse")
    ...     history = model.fit(np.ones((32, 4)), np.ones(32), batch_size=16, verbose=0)  # 8 rows on each
    >>> strategy.num_replicas_in_sync
    2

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
    ) -> None:
        if all_reduce not in _ALGORITHMS:
            raise ValueError(f"`all_reduce` must be one of {list(_ALGORITHMS)}, but got {all_reduce!r}.")
        if gradient_dtype not in (None, *dtypes.HALF_PRECISION):
            raise ValueError(f"`gradient_dtype` must be 'float16', 'bfloat16' or None, but got {gradient_dtype!r}.")
        if not isinstance(sync_batch_norm, bool):
            raise ValueError(f"`sync_batch_norm` must be True or False, but got {sync_batch_norm!r}.")
        self._savings: dict[str, Any] = {"shard_weights": shard_weights, "recompute": recompute}
        for name, value in self._savings.items():
            if not isinstance(value, bool) and value != "auto":
                raise ValueError(f"`{name}` must be 'auto', True or False, but got {value!r}.")
        self._sync_batch_norm = sync_batch_norm
        self._all_reduce, self._gradient_dtype = all_reduce, gradient_dtype and dtypes.standardize(gradient_dtype)
        offered = discovery.resolve((discovery.list_devices("gpu") or [CPU]) if devices is None else devices)
        if not offered:
            raise ValueError("devices is empty. Leave it out to use every GPU, or the CPU if there is none.")
        if len({device.kind for device in offered}) > 1:
            raise ValueError(f"devices must be all GPUs or all 'cpu', but got {[d.name for d in offered]}.")
        self._batch_split = balancing.checked(batch_split, self._count_replicas(offered))
        self._devices = self._take(offered, were_named=devices is not None)

    def _count_replicas(self, offered: tuple[Device, ...]) -> int:
        return len(offered)

    def _take(self, offered: tuple[Device, ...], were_named: bool) -> tuple[Device, ...]:
        """Choose this process's devices among those `offered`, and warn if another process is using them."""
        if self._all_reduce == "nccl" and offered[0].kind == "gpu":
            _check_whole_cards(offered)
        claims.warn_if_taken(offered, claims.claimant if were_named else claims.occupant, stacklevel=4)
        return offered

    @property
    def devices(self) -> tuple[Device, ...]:
        """The device of each replica in this process, in order."""
        return self._devices

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas that each batch is split across."""
        return len(self._devices)

    def scope(self) -> Self:
        """Return the strategy itself, so that `with strategy.scope():` works as it does in TensorFlow."""
        return self

    def all_reduce(self, arrays: Sequence[Any]) -> list[Any]:
        """Sum a list of arrays, one for each replica, and return a list with each replica's copy of the sum.

        The arrays must have one shape and dtype, and the copies are equal bit for bit. NumPy arrays give NumPy arrays.
        CuPy arrays give CuPy arrays, each on its replica's card.

        ```pycon
        >>> strategy = mirrored.MirroredStrategy(["cpu", "cpu"])
        >>> [total.tolist() for total in strategy.all_reduce([np.array([1.0, 2.0]), np.array([10.0, 20.0])])]
        [[11.0, 22.0], [11.0, 22.0]]

        ```
        """
        return collectives.all_reduce(self._placement, arrays)

    def broadcast(self, array: Any) -> list[Any]:
        """Return a list with a copy of a NumPy or CuPy array for each replica, placed as by `all_reduce`."""
        return collectives.broadcast(self._placement, array)

    @property
    def _placement(self) -> Placement:
        how = self._all_reduce, self._gradient_dtype, self._sync_batch_norm
        return Placement(self._devices, *how, batch_split=self._batch_split, **self._savings)

    def __repr__(self) -> str:
        chosen = self._placement._asdict()
        options = (f", {k}={chosen[k]!r}" for k, usual in Placement._field_defaults.items() if chosen[k] != usual)
        return f"MirroredStrategy({[device.name for device in self._devices]}{''.join(options)})"


def _check_whole_cards(devices: Sequence[Device]) -> None:
    if any(device.part for device in devices) or len({device.whole for device in devices}) < len(devices):
        raise ValueError(
            f"all_reduce='nccl' needs a whole card for each replica, but the devices are {[d.name for d in devices]}. "
            "For slices, or replicas that share a card, use all_reduce='auto'."
        )
