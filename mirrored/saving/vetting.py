"""Refusing configs that hold code, or that would take unbounded time or memory to build."""

import json
from typing import Any

from mirrored.saving.contents import Config
from mirrored.serialization import objects_in

GREATEST_DEPTH = 200  # of JSON, in which each nested model takes three levels
GREATEST_CALLS = 100_000
GREATEST_COUNT = 1_000_000  # of thresholds, classes or buckets, which take memory at construction
GREATEST_STATEFUL_BATCH = 100_000
UNSAVED = "__unsaved__"  # the class name of a placeholder for what a config could not express

_CODE = ("__lambda__", "TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer", "TFSMLayer", "TorchModuleWrapper")
WAY_OUT = "Build the model in code, and call `load_weights` on this file."
_TOO_DEEP = f"its config is nested more than {GREATEST_DEPTH} deep."


def parse(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"its config is not valid JSON: {error}.") from error


def check_work(config: Any) -> None:
    """Refuse a config that would take endless time or memory to build."""
    _check_depth(config)
    entries = [entry for entry in objects_in(config) if isinstance(entry.get("config"), dict)]
    for entry in entries:
        for noun, count in _counts(entry).items():
            if count > GREATEST_COUNT:
                raise ValueError(f"its {entry['class_name']} would have more than {GREATEST_COUNT:,} {noun}.")
    is_stateful = any(entry["config"].get("stateful") for entry in entries)
    if is_stateful and max(_batch_size(entry["config"]) for entry in entries) > GREATEST_STATEFUL_BATCH:
        raise ValueError(f"its stateful layers would keep the states of more than {GREATEST_STATEFUL_BATCH:,} rows.")
    _calls(config, {})


def check_no_code(config: Any) -> None:
    for entry in objects_in(config):
        kind, options = entry["class_name"], entry.get("config")
        if kind in _CODE or (kind == "Lambda" and _holds_bytecode(options)):
            name = options.get("name") if isinstance(options, dict) else None
            raise ValueError(f"the {kind} {name or 'in it'!r} is code, and code in a file is never run. {WAY_OUT}")
        if kind == UNSAVED:
            raise ValueError(f"it was saved without {options}. {WAY_OUT}")


def _check_depth(config: Any) -> None:
    level = [config]
    for _ in range(GREATEST_DEPTH):
        nests = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [child for nest in nests for child in nest]):
            return
    raise ValueError(_TOO_DEEP)


def _holds_bytecode(options: Any) -> bool:
    functions = [options.get(key) for key in ("function", "output_shape", "mask")]
    return any(isinstance(f, dict) and f.get("class_name") == "__lambda__" for f in functions) or "lambda" in (
        options.get("function_type"),
        options.get("output_shape_type"),
    )


def _counts(entry: Config) -> dict[str, float]:
    options = entry["config"]
    return {
        "thresholds": _size(options.get("num_thresholds")) * (_size(options.get("num_labels")) or 1),
        "classes": _size(options.get("num_classes")) if "IoU" in str(entry["class_name"]) else 0,
        "buckets": _size(options.get("num_oov_indices")),
    }


def _batch_size(options: Config) -> float:
    shape = options.get("batch_shape") or options.get("batch_input_shape")
    shape = shape.get("items") if isinstance(shape, dict) else shape
    return _size(shape[0]) if isinstance(shape, list) and shape else 0


def _size(value: Any) -> float:
    return abs(value) if isinstance(value, int | float) else 0


def _calls(value: Any, shared: dict[str, int]) -> int:
    """Count the layer calls in one run of a config. Nested models that each call the next twice make it exponential."""
    if isinstance(value, list):
        count = sum(_calls(item, shared) for item in value)
    elif not isinstance(value, dict):
        return 0
    elif "class_name" not in value:
        count = _calls(list(value.values()), shared)
    else:
        count = max(_calls(value.get("config"), shared), "inbound_nodes" in value or "build_config" in value)
        if (number := value.get("shared_object_id", value.get("mirrored_id"))) is not None:
            count = shared[str(number)] = max(count, shared.get(str(number), 0))
        count *= max(len(value.get("inbound_nodes") or ()), 1)
    if count > GREATEST_CALLS:
        raise ValueError(f"its model would call layers more than {GREATEST_CALLS:,} times.")
    return count
