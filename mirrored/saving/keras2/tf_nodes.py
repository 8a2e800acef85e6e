"""The graph nodes that TensorFlow 2.3 and earlier put in a `TensorFlowOpLayer`, as calls of its functions."""

import base64
from typing import Any

from mirrored.naming import snake_case
from mirrored.saving.contents import Config

Call = tuple[str, list[Any], Config]  # a function's name, its arguments and its keywords

_FUNCTIONS = {
    "AddV2": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "RealDiv": "divide",
    "DivNoNan": "divide_no_nan",
    "Neg": "negative",
    "FloorMod": "mod",
    "SelectV2": "where",
    "ReverseV2": "reverse",
    "PadV2": "pad",
    "ArgMax": "argmax",
    "ArgMin": "argmin",
}
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "Any", "All")
_DTYPES = {"FLOAT": "float32", "DOUBLE": "float64", "HALF": "float16"}
# Nodes whose function takes their inputs as they are, and these of their attributes.
_ATTRIBUTES = {
    "AvgPool": ("ksize", "strides", "padding", "data_format"),
    "BiasAdd": ("data_format",),
    "Cumsum": ("exclusive", "reverse"),
    "DepthToSpace": ("block_size", "data_format"),
    "LeakyRelu": ("alpha",),
    "MaxPool": ("ksize", "strides", "padding", "data_format"),
    "MirrorPad": ("mode",),
    "OneHot": ("axis",),
}


def as_call(config: Config, tensors: Any) -> Call:
    node, constants = config["node_def"], config.get("constants") or {}
    inputs = list(tensors) if isinstance(tensors, list) else [tensors]
    for position in sorted(constants, key=int):
        inputs.insert(int(position), constants[position])
    kind, attrs = node["op"], {key: _attribute(value) for key, value in node.get("attr", {}).items()}
    return _reshuffled(kind, inputs, attrs) or (
        "pad" if kind == "MirrorPad" else _FUNCTIONS.get(kind) or snake_case(kind),
        inputs,
        {key: attrs[key] for key in _ATTRIBUTES.get(kind, ()) if key in attrs},
    )


def _reshuffled(kind: str, inputs: list[Any], attrs: Config) -> Call | None:
    """The call for a node whose inputs and attributes are not its function's arguments as they stand."""
    match kind:
        case _ if kind in _REDUCTIONS:
            return f"reduce_{kind.lower()}", inputs, {"keepdims": attrs.get("keep_dims")}
        case "MatMul" | "BatchMatMul" | "BatchMatMulV2" | "BatchMatMulV3":
            flags = [attrs.get(f"transpose_{a}") or attrs.get(f"adj_{x}") for a, x in ("ax", "by")]
            return "matmul", [*inputs, *flags], {}
        case "AddN":
            return "add_n", [inputs], {}
        case "Cast":
            return "cast", [*inputs, attrs["DstT"]], {}
        case "ConcatV2":
            return "concat", [inputs[:-1], inputs[-1]], {}
        case "Einsum":
            return "einsum", [attrs["equation"], *inputs], {}
        case "GatherV2":
            return "gather", inputs, {"batch_dims": attrs.get("batch_dims", 0)}
        case "IdentityN":  # it gives a function a gradient of its own, and the first input is the result
            return "identity", inputs[:1], {}
        case "Pack":
            return "stack", [inputs, attrs.get("axis", 0)], {}
        case "PadV2":
            return "pad", [*inputs[:2], "constant", inputs[2]], {}
        case "ResizeBilinear" | "ResizeNearestNeighbor" if attrs.get("half_pixel_centers"):
            return "resize", [*inputs, "bilinear" if kind == "ResizeBilinear" else "nearest"], {}
        case "Split":
            return "split", [inputs[1], attrs["num_split"], inputs[0]], {}
        case "SplitV":
            return "split", inputs, {}
        case "Squeeze":
            return "squeeze", [*inputs, attrs.get("squeeze_dims") or None], {}
        case "StridedSlice":
            return "getitem", [inputs[0], _slice_spec(inputs[1], inputs[2], inputs[3], attrs)], {}
        case "Unpack":
            return "unstack", [*inputs, attrs.get("num"), attrs.get("axis", 0)], {}
    return None


def _attribute(value: Config) -> Any:
    """In the JSON of a protocol buffer, integers are text and text is base64."""
    match value:
        case {"i": number}:
            return int(number)
        case {"list": items}:
            return [int(number) for number in items.get("i", ())]
        case {"s": text}:
            return base64.b64decode(text).decode(errors="replace")
        case {"type": str(name)}:
            return _DTYPES.get(name.removeprefix("DT_"), name.removeprefix("DT_").lower())
    return value.get("b", value.get("f"))


def _slice_spec(begins: Any, ends: Any, strides: Any, masks: Config) -> list[Any]:
    """Bit i of each mask says how to read the i-th begin, end and stride."""
    if not all(isinstance(bounds, list) for bounds in (begins, ends, strides)):
        raise TypeError("its bounds are known only when it runs")
    parts: list[Any] = []
    for i, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        flags = {key.removesuffix("_mask") for key, bits in masks.items() if key.endswith("_mask") and bits >> i & 1}
        if "ellipsis" in flags:
            parts.append({"class_name": "__ellipsis__"})
        elif "new_axis" in flags:
            parts.append(None)
        elif "shrink_axis" in flags:
            parts.append(begin)
        else:
            start, stop = None if "begin" in flags else begin, None if "end" in flags else end
            parts.append({"start": start, "stop": stop, "step": stride})
    return parts
