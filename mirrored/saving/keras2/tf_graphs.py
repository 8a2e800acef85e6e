"""Translating the layers that wrap one TensorFlow operation into our ops. They hold only its name, and no code."""

from typing import Any

from mirrored.saving.contents import Config
from mirrored.saving.keras2 import tf_functions, tf_nodes
from mirrored.saving.keras2.tf_layers import ARITHMETIC, ComputedReshape
from mirrored.saving.vetting import WAY_OUT
from mirrored.serialization import name_of, objects_in

_KINDS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
_DEEPEST_SIZE = 4  # operations that one size of a reshape may nest


def translated(entries: list[Config], outputs: list[str]) -> list[Config]:
    """The layers of a graph, whose calls are in Keras 3's form. `outputs` names those that give its outputs."""
    calls = {entry["name"]: entry for entry in entries if entry["class_name"] in _KINDS}
    if not calls:
        return entries
    by_name, replaced = {entry["name"]: entry for entry in entries}, {}
    # From the outputs backwards, so that what only computed a size for a reshape is never reached.
    pending = [*outputs, *(name for name in by_name if name not in calls)]
    while pending:
        if (name := pending.pop()) not in replaced:
            replaced[name] = _operations(calls[name], calls) if name in calls else [by_name[name]]
            used = (source for entry in replaced[name] for source in _sources(entry["inbound_nodes"]))
            pending += [source for source in used if source in by_name]
    return [entry for name in by_name for entry in replaced.get(name, ())]


def _sources(nodes: Any) -> list[str]:
    return [item["config"]["keras_history"][0] for item in objects_in(nodes) if tf_functions.is_tensor(item)]


def _operations(entry: Config, calls: dict[str, Config]) -> list[Config]:
    """The layer configs that replace one entry. The last of them takes over its name."""
    made: list[Config] = []

    def op(what: Any, /, *args: Any, **kwargs: Any) -> Config:
        if isinstance(what, str):
            layer, node = {"class_name": "Operation", "config": {"function": what}}, {"kwargs": kwargs}
        else:
            layer, node = {"class_name": name_of(what), "config": kwargs}, {}
        made.append(layer | {"name": f"{entry['name']}.{len(made)}", "inbound_nodes": [node | {"args": list(args)}]})
        return {"class_name": "__keras_tensor__", "config": {"keras_history": [made[-1]["name"], 0, 0]}}

    function = entry["config"].get("function")
    try:
        function, args, kwargs = _call(entry)
        if (rule := tf_functions.rule_for(function)) is None:
            raise TypeError("`mirrored.ops` has no counterpart")
        if function == "reshape" and _sources(shape := kwargs.get("shape", args[-1])):
            _computed_reshape(op, args[0], shape, calls)
        else:
            rule(op, *args, **kwargs)
    except (TypeError, LookupError, AttributeError) as error:
        raise ValueError(
            f"the {entry['class_name']} {entry['name']!r} is code of TensorFlow's, {function!r}, that cannot be "
            f"translated: {error}. {WAY_OUT}"
        ) from error
    made[-1]["name"] = entry["name"]
    return made


def _call(entry: Config) -> tf_nodes.Call:
    (node,) = entry["inbound_nodes"]
    if entry["class_name"] == "TensorFlowOpLayer":
        return tf_nodes.as_call(entry["config"], node["args"][0])
    # TensorFlow writes out the defaults of some options, which the rules need not know.
    kwargs = {key: value for key, value in node["kwargs"].items() if key != "name" and value is not None}
    return entry["config"]["function"], list(node["args"]), kwargs


def _producer(value: Any, calls: dict[str, Config]) -> tuple[str, list[Any]]:
    """The function that gave a tensor, without its module, and all of its arguments in order."""
    if not tf_functions.is_tensor(value) or (name := value["config"]["keras_history"][0]) not in calls:
        return "", []
    function, args, kwargs = _call(calls[name])
    return function.rpartition(".")[2], [*args, *kwargs.values()]


def _computed_reshape(op: tf_functions.Op, x: Config, shape: Any, calls: dict[str, Config]) -> None:
    """A reshape to sizes such as `tf.shape(y)[0]`."""
    inputs = [x]

    def expression(size: Any, depth: int) -> Any:
        match _producer(size, calls):
            case "getitem", [whole, int(axis) | [int(axis)]] if (source := _producer(whole, calls))[0] == "shape":
                inputs.append(source[1][0])
                return ["size", len(inputs) - 1, axis]
            case function, [a, b] if function in ARITHMETIC and depth < _DEEPEST_SIZE:
                return [function, expression(a, depth + 1), expression(b, depth + 1)]
        if not isinstance(size, int):
            raise TypeError("its sizes are not simple arithmetic on those of tensors")
        return size

    function, arguments = _producer(shape, calls)
    sizes = arguments[0] if function == "stack" else shape
    op(ComputedReshape, inputs, sizes=[expression(size, 0) for size in sizes])
