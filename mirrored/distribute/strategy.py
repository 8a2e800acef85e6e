"""Choosing the devices that a model is mirrored on."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from mirrored.devices import balancing, claims, discovery
from mirrored.devices.device import CPU, Device, Placement, Scope
from mirrored.distribute import collectives
from mirrored.graph import dtypes

_ALGORITHMS = ("auto", "direct", "ring", "tree", "host", "nccl")


class MirroredStrategy(Scope):
    """Inside `with MirroredStrategy():`, each batch is split across the devices, with one device's result.

    `devices` holds `Device`s, GPU numbers or names. A device that is listed several times gets several
    replicas. The default is every visible GPU, or the CPU if there is none.

    `all_reduce` is "direct" (all to all), "ring", "tree", "host" (no peer copies), or "auto" to choose for each
    bucket from its size and the links. "nccl" leaves it to NVIDIA's library, which needs a whole card for each replica.
    A `gradient_dtype` of "float16" or "bfloat16" halves the bytes that gradients take on the way; they are still added
    in float32, except by NCCL. With `sync_batch_norm=False`, each replica's BatchNormalization goes by its own rows:
    that waits less, but the result depends on the number of replicas.

    Two options trade time for memory, and change no result. With `shard_weights`, each replica keeps only its own part
    of the weights, gradients and optimizer state. With `recompute`, the backward pass makes activations again in place
    of keeping them. "auto" uses either only as far as a step needs it to fit.

    `batch_split` has a positive number for each replica: its share of each batch. "auto" is even on like devices. On
    unlike ones it follows their nominal speeds, as far as their memory allows.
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
        if self._all_reduce == "nccl" and offered[0].kind == "gpu":
            _check_whole_cards(offered)
        claims.warn_if_taken(offered, claims.claimant if were_named else claims.occupant, stacklevel=4)
        return offered

    @property
    def devices(self) -> tuple[Device, ...]:
        return self._devices

    @property
    def num_replicas_in_sync(self) -> int:
        return len(self._devices)

    def scope(self) -> Self:
        """The strategy itself, for scripts that were written for TensorFlow."""
        return self

    def all_reduce(self, arrays: Sequence[Any]) -> list[Any]:
        """The sum of one array for each replica, once for each replica, with the same bits.

        NumPy arrays give NumPy arrays. CuPy arrays give CuPy arrays, each on its replica's card.
        """
        return collectives.all_reduce(self._placement, arrays)

    def broadcast(self, array: Any) -> list[Any]:
        """A copy of a NumPy or CuPy array for each replica, as `all_reduce` would return it."""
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
