"""Checking the data arguments of `fit`, `evaluate` and `predict`, and turning them into feeds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mirrored.devices import balancing
from mirrored.devices.device import check_count
from mirrored.layers.ids import EXACT_UP_TO, largest_id
from mirrored.layers.strings import separate_texts
from mirrored.layers.symbolic import symbols
from mirrored.ops.integers import LONG_INTEGERS
from mirrored.training.compiled import ModelPrograms
from mirrored.training.data.array_feed import ArrayFeed
from mirrored.training.data.arrays import NAMES, Data
from mirrored.training.data.class_weights import ClassWeights
from mirrored.training.data.conversion import column_names
from mirrored.training.data.feed import Feed
from mirrored.training.data.iterables import IterableFeed, is_iterable_of_batches
from mirrored.training.loop.lockstep import agree_on_data
from mirrored.training.steps import Trainable

_DEFAULT_BATCH_SIZE = 32
_VALIDATION_NAMES = tuple(f"validation_data[{index}]" for index in range(3))


def check_counts(least: int, **counts: Any) -> None:
    """Raise unless each keyword's value is None or a whole number of at least `least`."""
    for name, value in counts.items():
        if value is not None:
            check_count(name, value, least)


@dataclass(frozen=True)
class Reader:
    """Converts users' data to the structure and dtypes that one model needs."""

    floats: str
    counts: tuple[int, int]  # of the model's inputs and outputs, or 0 where it has not declared them
    input_names: tuple[Any, ...]
    largest_id: float  # the largest integer id that the inputs may hold, which must not be rounded
    class_weight: ClassWeights | None = None

    @staticmethod
    def of(model: Trainable, class_weight: Mapping[int, float] | None = None) -> "Reader":
        inputs, outputs = getattr(model, "inputs", ()), getattr(model, "outputs", ())
        largest = max(largest_id(model), 2**31 if any(x.dtype in LONG_INTEGERS for x in symbols(inputs)) else 0)
        floats = "float64" if model.compute_dtype == "float64" else "float32"
        declared = getattr(model, "input", None) if inputs else None
        names = tuple(declared) if isinstance(declared, dict) else tuple(x.name for x in symbols(inputs))
        return Reader(floats, (len(inputs), len(outputs)), names, largest, ClassWeights.of(class_weight, model))

    def arrays(self, x: Any, y: Any = None, sample_weight: Any = None, names: tuple[str, ...] = NAMES) -> Data:
        x, y = map(_stack_rows, (separate_texts(_by_column(x, self.input_names), self.counts[0]), y), self.counts)
        data = Data.of(x, y, sample_weight, self.floats, names)
        if self.largest_id <= EXACT_UP_TO["float64"]:  # larger ids may wrap, as their vocabulary's did too
            for field in data.fields:
                field.refuse_wrapping()
        if self.largest_id > EXACT_UP_TO["float32"]:
            data = data.with_exact_ids()
        return self.class_weight.add_to(data) if self.class_weight else data

    def read(self, x: Any, y: Any = None, sample_weight: Any = None) -> "Data | BatchSource":
        if not is_iterable_of_batches(x) or (isinstance(x, list) and y is not None):
            return self.arrays(x, y, sample_weight)
        if y is not None or sample_weight is not None:
            raise ValueError(
                f"`x` is a {type(x).__name__} of batches, so `y` and `sample_weight` must be left out. "
                "Have it give (x, y) or (x, y, sample_weight)."
            )
        return BatchSource(x, "x", self)

    def hold_out(
        self, data: "Data | BatchSource", given: Any, split: float
    ) -> tuple["Data | BatchSource", "Data | BatchSource | None"]:
        """Return the training data and the validation data, if any. Class weights do not apply to the latter."""
        plain = replace(self, class_weight=None)
        if given is None and not split:
            return data, None
        if given is None:
            if isinstance(data, BatchSource):
                raise ValueError("`validation_split` needs arrays as `x`, but got batches. Pass `validation_data`.")
            kept, held = data.split(split)
            return kept, Data(held.nest[:2], held.first_row) if self.class_weight else held
        is_nested_pair = isinstance(given, list) and isinstance(data, Data) and isinstance(data.nest[0], list | tuple)
        if is_iterable_of_batches(given) and not is_nested_pair:
            return data, BatchSource(given, "validation_data", plain)
        parts = given if isinstance(given, list | tuple) else (given,)
        if not 1 <= len(parts) <= 3 or (isinstance(data, Data) and (len(parts) == 1) != (len(data.nest) == 1)):
            raise ValueError("`validation_data` must be (x, y) or (x, y, sample_weight), with y only if `fit` has one.")
        x, y, sample_weight = (*parts, None, None)[:3]
        return data, plain.arrays(x, y, sample_weight, _VALIDATION_NAMES)


@dataclass(frozen=True)
class BatchSource:
    """An iterable of batches, and the name of the argument that it came in."""

    source: Any
    name: str
    reader: Reader


def feed_for(
    data: Data | BatchSource,
    programs: ModelPrograms,
    mode: str,
    batch_size: int | None,
    steps: int | None = None,
    reused: bool = False,
) -> Feed:
    """Make the feed for a step of this `mode`. As in Keras, batches from an iterable ignore `batch_size`."""
    backend, prepare, size = programs.workspace.backend, programs.preparer(mode), int(batch_size or _DEFAULT_BATCH_SIZE)
    split = balancing.shares_of(programs.placement)
    feed = (
        IterableFeed(data.source, data.name, lambda *parts: prepare(data.reader.arrays(*parts)), backend, steps, split)
        if isinstance(data, BatchSource)
        else ArrayFeed(prepare(data, size), size, backend, reused, split)
    )
    agree_on_data(feed, steps)
    return feed


def _by_column(x: Any, names: tuple[Any, ...]) -> Any:
    """A data frame feeds several inputs if it has a column named after each."""
    return {name: x[name] for name in names} if len(names) > 1 and set(names) <= set(column_names(x)) else x


def _stack_rows(value: Any, count: int) -> Any:
    """Stack a list of equal-shaped arrays if the model takes only one, since they must then be its rows."""
    if count != 1 or not isinstance(value, list) or len(value) < 2:
        return value
    shapes = {item.shape if isinstance(item, np.ndarray) else None for item in value}
    return np.stack(value) if len(shapes) == 1 and None not in shapes else value
