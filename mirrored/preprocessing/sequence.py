"""The older place of `utils.pad_sequences`."""

from mirrored.omitted import explain_omitted
from mirrored.utils import pad_sequences

__all__ = ["pad_sequences"]

__getattr__ = explain_omitted(__name__, {"TimeseriesGenerator": "Use `utils.timeseries_dataset_from_array`."})
