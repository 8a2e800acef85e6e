"""Matching the losses and metrics that `compile` was given to a model's outputs."""

import warnings
from collections.abc import Callable, Container, Sequence
from typing import Any

from mirrored import losses, metrics, ops, tree
from mirrored.graph.tensor import Tensor, as_tensor
from mirrored.losses.alignment import is_built_in
from mirrored.losses.loss import Loss, LossFunctionWrapper
from mirrored.metrics.metric import Mean, MeanMetricWrapper, Metric
from mirrored.serialization import serialize

# Short names that stand for the binary, sparse or categorical variant, whichever the shapes call for.
_BY_SHAPE = {"accuracy": "accuracy", "acc": "accuracy", "crossentropy": "crossentropy", "ce": "crossentropy"}


def map_spec(function: Callable[[Any], Any], spec: Any) -> Any:
    """Like `tree.map_structure`, but None stays, and the config of an object is a leaf."""
    if isinstance(spec, dict) and spec.get("class_name") == "__tuple__":
        spec = spec["config"]["value"]
    if isinstance(spec, dict) and "class_name" not in spec:
        return {key: map_spec(function, item) for key, item in spec.items()}
    if isinstance(spec, list | tuple):
        return [map_spec(function, item) for item in spec]
    return None if spec is None else function(spec)


class Outputs:
    """A model's outputs as a flat list, with the names by which arguments and logs refer to them."""

    def __init__(self, y_pred: Any, layer_names: Sequence[str] | None) -> None:
        self.values = tree.flatten(y_pred)
        self._form, self._unsorted_keys = tree.form(y_pred), tree.unsorted_keys(y_pred)
        self._fields = getattr(y_pred, "_fields", ())
        self._layer_names = list(layer_names or ())
        keyed = isinstance(y_pred, dict) and len(y_pred) == len(self.values)
        self.names: list[str] = sorted(y_pred) if keyed else self._layer_names

    def __len__(self) -> int:
        return len(self.values)

    def spread(self, what: str, given: Any) -> list[Any]:
        """One item for each output, from a list, a dict by name, or a single item that serves all."""
        given = self._by_field(given)
        if tree.form(given) == self._form:
            return tree.flatten(given)
        if isinstance(given, dict):
            for names in (self.names, self._layer_names):
                if given.keys() <= set(names):
                    if what == "y" and (repeated := [name for name in given if names.count(name) > 1]):
                        raise ValueError(f"Several outputs are named {repeated[0]!r}, so `y` must be a list.")
                    return [given.get(name) for name in names or [""] * len(self)]
            if len(given) == len(self) == 1 and not self.names:
                return list(given.values())
            known = f"are named {self.names}" if self.names else "have no names: use a list"
            raise ValueError(f"`{what}` has the keys {list(given)}, but the model's outputs {known}.")
        if not isinstance(given, list | tuple):
            return [given] * len(self)
        if len(given) != len(self):
            raise ValueError(
                f"`{what}` has {len(given)} entries, but the model has {len(self)} outputs. "
                "Give one entry for each output, or a dict by output name."
            )
        if self._unsorted_keys and not _all_alike(given):
            warnings.warn(
                f"The model's outputs are a dict with the keys {self._unsorted_keys}, so a list as `{what}` is "
                f"ambiguous. As in Keras, it is read in the order {sorted(self._unsorted_keys)}. Give a dict.",
                stacklevel=2,
            )
        return list(given)

    def _by_field(self, given: Any) -> Any:
        """Match a named tuple by its field names, if they are those of the outputs."""
        fields = set(getattr(given, "_fields", ()))
        if fields and fields == set(self._fields):
            return [getattr(given, name) for name in self._fields]
        return given._asdict() if fields and fields == set(self.names) else given


def _all_alike(entries: Sequence[Any]) -> bool:
    """Whether the order of these losses, metrics, weights or targets makes no difference."""

    def essence(item: Any) -> Any:
        if isinstance(item, Loss | Metric):
            return type(item), getattr(item, "fn", None), serialize(item.get_config())
        return item if isinstance(item, str | int | float) else id(item)

    first, *others = ([essence(item) for item in tree.flatten(entry)] for entry in entries)
    return all(other == first for other in others)


class CompiledLoss:
    """The weighted sum of the outputs' losses. If there are several, each is also logged, unweighted."""

    def __init__(self, loss: Any, loss_weights: Any) -> None:
        self._losses = map_spec(_as_loss, loss)
        self._weights = loss_weights
        self._trackers: dict[int, Mean] = {}

    @property
    def trackers(self) -> list[Metric]:
        return list(self._trackers.values())

    def __call__(self, y: Any, outputs: Outputs, sample_weight: Any) -> list[Tensor]:
        """The terms of the sum."""
        chosen = {i: loss for i, loss in enumerate(outputs.spread("loss", self._losses)) if loss is not None}
        if len(chosen) > 1 and y is not None and not isinstance(y, dict | list | tuple):
            raise ValueError(f"{len(chosen)} outputs have a loss, but `y` is one array. Give a list or a dict.")
        targets, weights = outputs.spread("y", y), outputs.spread("sample_weight", sample_weight)
        factors = outputs.spread("loss_weights", self._weights)
        terms = []
        for i, loss in chosen.items():
            y_true, y_pred = targets[i], outputs.values[i]
            if y_true is None and (isinstance(loss, str) or is_built_in(loss)):
                output = repr(outputs.names[i]) if outputs.names else i
                raise ValueError(f"Output {output} has a loss, but no targets. Pass them in `y`.")
            if isinstance(loss, str):
                loss = _as_loss(_variant(loss, y_true, y_pred))
            value = loss(y_true, y_pred, weights[i])
            if len(chosen) > 1:
                tracker = self._tracker(i, outputs.names[i] if outputs.names else loss.name)
                tracker.update_state(value, sample_weight=batch_size(y_pred))
            terms.append(value if factors[i] is None else value * factors[i])
        return terms

    def _tracker(self, index: int, name: str) -> Mean:
        if index not in self._trackers:
            self._trackers[index] = Mean(_unused(f"{name}_loss", [t.name for t in self.trackers]))
        return self._trackers[index]


class CompiledMetrics(Metric):
    """All of `metrics` and `weighted_metrics` as one metric, whose result is a dict by log name."""

    def __init__(self, plain: Any, weighted: Any, output_names: Sequence[str] | None) -> None:
        super().__init__(name="compile_metrics")
        self._specs = {
            "metrics": map_spec(_as_metric, plain),
            "weighted_metrics": map_spec(_as_metric, weighted),
        }
        self.output_names = output_names
        self._logged: dict[str, tuple[Metric, int, bool]] = {}  # with its output, and whether it is weighted

    @property
    def metrics(self) -> list[Metric]:
        return list(self.by_log_name.values())

    @property
    def by_log_name(self) -> dict[str, Metric]:
        return {name: metric for name, (metric, _, _) in self._logged.items()}

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        outputs = Outputs(y_pred, self.output_names)
        targets, weights = outputs.spread("y", y_true), outputs.spread("sample_weight", sample_weight)
        self._logged = self._logged or self._match(targets, outputs)
        for metric, i, weighted in self._logged.values():
            if weighted and weights[i] is not None:
                metric.update_state(targets[i], outputs.values[i], sample_weight=weights[i])
            else:
                metric.update_state(targets[i], outputs.values[i])

    def _match(self, targets: list[Any], outputs: Outputs) -> dict[str, tuple[Metric, int, bool]]:
        logged: dict[str, tuple[Metric, int, bool]] = {}
        for what, spec in self._specs.items():
            if not spec:
                continue
            weighted = what == "weighted_metrics"
            groups = [spec] if len(outputs) == 1 and not isinstance(spec, dict) else outputs.spread(what, spec)
            for i, group in enumerate(groups):
                prefix = f"{outputs.names[i]}_" if len(outputs) > 1 and outputs.names else ""
                for item in filter(None, tree.flatten(group)):
                    metric = _resolve_metric(item, targets[i], outputs.values[i])
                    if any(metric is other for other, _, _ in logged.values()):
                        raise ValueError(f"{metric!r} is given twice. Make a new one for each use.")
                    name = metric.name.removeprefix(prefix)  # Keras 2 saved names with their prefix
                    if weighted and prefix + name in logged:
                        name = f"weighted_{name}"
                    logged[_unused(prefix + name, logged)] = metric, i, weighted
        return logged

    def result(self) -> dict[str, Any]:
        results = {}
        for name, metric in self.by_log_name.items():
            results.update(named_results(name, metric))
        return results

    def reset_state(self) -> None:
        for metric in tree.flatten(self._specs) + self.metrics:
            if isinstance(metric, Metric):
                metric.reset_state()


def named_results(name: str, metric: Metric) -> dict[str, Any]:
    """A metric may report several values, under names of its own."""
    result = metric.result()
    return result if isinstance(result, dict) else {name: result}


def loss_name(loss: Any) -> str:
    """The name of a loss that is given as a string, a function or an object."""
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)


def batch_size(data: Any) -> int:
    shapes = (ops.shape(leaf) for leaf in tree.flatten(data) if leaf is not None)
    return next((shape[0] for shape in shapes if shape), 1)


def _as_loss(identifier: Any) -> Loss | str:
    if isinstance(identifier, str) and _BY_SHAPE.get(identifier.lower()) == "crossentropy":
        return identifier
    loss = losses.get(identifier)
    return loss if isinstance(loss, Loss) else LossFunctionWrapper(loss, name=_given_name(identifier))


def _as_metric(identifier: Any) -> Metric | str:
    if isinstance(identifier, str) and identifier.lower() in _BY_SHAPE:
        return identifier
    found = metrics.get(identifier)
    metric = found if isinstance(found, Metric) else MeanMetricWrapper(found)
    metric.name = _given_name(identifier) or metric.name
    return metric


def _given_name(identifier: Any) -> str | None:
    """The name in the logs of a loss or metric that was given as a string, without a registered package's prefix."""
    return identifier.rpartition(">")[2] if isinstance(identifier, str) else None


def _resolve_metric(metric: Metric | str, y_true: Any, y_pred: Any) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if y_true is None:
        raise ValueError(f"The metric {metric!r} needs targets. Pass them in `y`.")
    settled = metrics.get(_variant(metric, y_true, y_pred))
    settled.name = metric
    return settled


def _variant(short_name: str, y_true: Any, y_pred: Any) -> str:
    """The full name, such as "binary_accuracy", that a short one such as "accuracy" means for these shapes."""
    true, pred = as_tensor(y_true).shape, as_tensor(y_pred).shape
    if len(pred) < 2 or pred[-1] == 1:
        kind = "binary"
    else:
        kind = "sparse_categorical" if len(true) < len(pred) or true[-1] == 1 else "categorical"
    return f"{kind}_{_BY_SHAPE[short_name.lower()]}"


def _unused(name: str, taken: Container[str]) -> str:
    candidate, repeats = name, 0
    while candidate in taken:
        repeats += 1
        candidate = f"{name}_{repeats}"
    return candidate
