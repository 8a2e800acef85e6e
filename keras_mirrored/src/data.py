"""Converting the data that Keras accepts into arguments for our `fit`, `evaluate` and `predict`."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from keras.src import tree
from keras.src.backend import config
from keras.src.backend.common import KerasTensor
from keras.src.trainers.data_adapters import get_data_adapter
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.data_adapter_utils import unpack_x_y_sample_weight

from mirrored.training.data.arrays import Data, with_nones


class Source:
    """One data argument, checked by Keras's adapter. Arrays bypass the adapter, so they can stay on the device."""

    def __init__(self, x: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> None:
        adapter = get_data_adapter(x, y, sample_weight, **options)
        self.limit = _step_limit(options.get("steps_per_epoch"), adapter.num_batches)
        self.steps: int | None = self.limit or adapter.num_batches
        self.is_arrays = isinstance(adapter, ArrayDataAdapter)
        self.batch_size: int | None = adapter.batch_size if self.is_arrays else None
        given: Any = unpack_x_y_sample_weight(adapter._inputs) if self.is_arrays else (_Batches(adapter), None, None)
        self.x, self.y, self.sample_weight = given

    def limit_in_groups(self, size: int) -> int | None:
        """The step limit, rounded up to a multiple of `size`: Keras runs whole groups of `steps_per_execution`."""
        return self.limit and -(-self.limit // size) * size

    def first_batch(self) -> Any:
        """The first batch as symbolic tensors, for Keras to build the model from."""
        if self.is_arrays:
            data = Data.of(self.x, self.y, self.sample_weight)
            batch = with_nones(data.specs(min(len(data), self.batch_size or 1)))
        else:
            with closing(iter(self.x)) as batches:
                if (batch := next(batches, None)) is None:
                    raise ValueError("`x` is empty: it gave no batches.")
        return as_symbolic(batch)

    def as_validation_data(self) -> Any:
        return (
            tuple(part for part in (self.x, self.y, self.sample_weight) if part is not None)
            if self.is_arrays
            else self.x
        )


def as_symbolic(batch: Any) -> Any:
    return tree.map_structure(lambda x: None if x is None else KerasTensor(x.shape, x.dtype), batch)


def _step_limit(wanted: int | None, available: int | None) -> int | None:
    if wanted and available and wanted > available:
        warnings.warn(
            f"Your input ran out of data: it has {available} batches, but {wanted} steps were asked for.", stacklevel=4
        )
    limits = [limit for limit in (wanted, config.max_steps_per_epoch()) if limit]
    return min(*limits, available or max(limits)) if limits else None


class _Batches:
    """A Keras data adapter as an iterable of batches, with a pass for each epoch."""

    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter

    def __len__(self) -> int:
        if self._adapter.num_batches is None:
            raise TypeError("The number of batches is not known.")
        return self._adapter.num_batches

    def __iter__(self) -> Iterator[Any]:
        self._adapter.on_epoch_begin()
        try:
            for batch in self._adapter.get_numpy_iterator():
                yield batch if isinstance(batch, tuple | list) else (batch,)
        finally:
            self._adapter.on_epoch_end()
