"""Converting any array-like object to rows of numbers, without importing the library that it comes from."""

import sys
from typing import Any

import numpy as np

from mirrored.devices.copying import to_host
from mirrored.graph.tensor import Array
from mirrored.training.data.stored import SparseRows, Stored, open_hdf5

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__", "__cuda_array_interface__", "tocsr")
_NOT_NUMBERS = {
    **dict.fromkeys("UST", ("text", "Give text an input of its own, with `StringLookup` or `TextVectorization`.")),
    **dict.fromkeys("Mm", ("dates or times", "Turn them into numbers first, such as days since a start.")),
    "c": ("complex numbers", "Pass the real and imaginary parts as two features."),
    "V": ("records", "Pass a dict of its fields, or stack them."),
}


def is_array(value: Any) -> bool:
    return any(hasattr(value, protocol) for protocol in _ARRAY_PROTOCOLS)


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def column_names(value: Any) -> tuple[Any, ...]:
    return tuple(value.columns) if _is_instance(value, "pandas", "DataFrame") else ()


def to_rows(name: str, value: Any) -> Array | Stored:
    """Convert `value` without a copy where possible. Data in a file stay in the file."""
    what = f"`{name}`"
    if not isinstance(value, list | tuple | range) and not is_array(value):
        raise TypeError(f"{what} must be an array with a row for each sample, but got a {type(value).__name__}.")
    rows: Array | Stored
    if _is_instance(value, "h5py", "Dataset"):
        if not value:
            raise ValueError(f"{what} is in an HDF5 file that has been closed. Keep it open while the model reads.")
        _check_kind(what, value.dtype if value.dtype != object else np.dtype(str))
        rows = open_hdf5(value)
    elif _is_instance(value, "pandas", "DataFrame"):
        rows = _frame(what, value)
    elif _is_instance(value, "pandas", "Series"):
        rows = _column(what if value.name is None else f"Column {value.name!r} of {what}", value)
    elif hasattr(value, "tocsr"):
        _check_kind(what, value.dtype)
        rows = SparseRows(value.tocsr())
    else:
        rows = _numbers(what, value)
    if not rows.shape:
        raise ValueError(f"{what} must have a row for each sample, but is a single number.")
    return rows


def _frame(what: str, frame: Any) -> Array:
    """Stack a DataFrame's columns. Rows are taken by position, and the index is ignored."""
    columns = [_column(f"Column {label!r} of {what}", column) for label, column in frame.items()]
    if len({column.shape for column in columns}) != 1:
        raise ValueError(f"{what} must have columns of one shape, but has {[column.shape for column in columns]}.")
    return np.stack(columns, axis=1)


def _column(what: str, column: Any) -> Array:
    """Convert a pandas column. Missing values raise, but NaN in a plain float column passes: the model may mask it."""
    _check_kind(what, column.dtype)
    is_plain = isinstance(column.dtype, np.dtype) and column.dtype != object
    if not is_plain and (missing := np.flatnonzero(column.isna())).size:
        raise ValueError(f"{what} has a missing value in row {missing[0]}. Use `fillna` or `dropna` first.")
    return _numbers(what, column.to_numpy())


def _numbers(what: str, value: Any) -> Array:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        row = np.argwhere(np.ma.getmaskarray(np.atleast_1d(value)))[0, 0]
        raise ValueError(f"{what} has a missing value in row {row}: it is masked. Use `filled` first.")
    array = _dense(what, value) if isinstance(value, list | tuple) else _on_host(value)
    if array.dtype == object:
        array = _dense(what, array.tolist())
    if array.dtype == object:
        array = _from_objects(what, array)
    _check_kind(what, array.dtype)
    return array


def _dense(what: str, lists: Any) -> Array:
    try:
        return np.asarray(lists)
    except ValueError:
        raise ValueError(
            f"{what} must have rows of one shape, but they differ. Even them out with `utils.pad_sequences`."
        ) from None


def _from_objects(what: str, array: Array) -> Array:
    for index, item in np.ndenumerate(np.atleast_1d(array)):
        if item is None or item is getattr(sys.modules.get("pandas"), "NA", None):
            raise ValueError(f"{what} has a missing value in row {index[0]}. Fill it in, or leave the row out.")
        if isinstance(item, str | bytes) or not hasattr(item, "__float__"):
            raise ValueError(
                f"{what} must hold real numbers, but row {index[0]} has {item!r:.60}. Encode it as numbers first."
            )
    return array.astype(np.float64)


def _check_kind(what: str, dtype: Any) -> None:
    if dtype.kind in _NOT_NUMBERS and dtype.name != "bfloat16":
        found, fix = _NOT_NUMBERS[dtype.kind]
        raise ValueError(f"{what} must hold real numbers, but has {found} (dtype {dtype}). {fix}")


def _on_host(value: Any) -> Array:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if _is_instance(value, "torch", "Tensor"):
        tensor = value.detach().cpu()
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    value = to_host(value)
    return (
        _from_dlpack(value) if hasattr(value, "__dlpack__") and not hasattr(value, "__array__") else np.asarray(value)
    )


def _from_dlpack(value: Any) -> Array:
    if value.__dlpack_device__()[0] == 1:  # the host
        return np.from_dlpack(value)
    for name in ("cupy", "torch"):  # they can import a GPU array whose own library cannot copy to the host
        if library := sys.modules.get(name):
            return _on_host(library.from_dlpack(value))
    return np.from_dlpack(value, device="cpu")
