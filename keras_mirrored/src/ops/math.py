"""Segments, transforms and special functions."""

from collections.abc import Callable
from typing import Any

from keras_mirrored.src.ops.promotion import adapt_all, adapted, floating, same
from keras_mirrored.src.tensors import convert_to_tensor
from mirrored import ops
from mirrored.graph.tensor import Tensor

globals().update(
    adapt_all("extract_sequences logdet rfft stft top_k"),
    **adapt_all("fft fft2 ifft2 irfft istft", 0),
    **adapt_all("in_top_k", 2),
    **adapt_all("erf erfc erfinv lgamma logsumexp rsqrt", 1, floating),
    **adapt_all("cdist gammainc", 2, floating),
)


def _by_segment(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Adapt a segment reduction. Outside a step, `num_segments` can be inferred from the ids."""

    def reduce(data: Any, segment_ids: Any, num_segments: int | None = None, sorted: bool = False) -> Tensor:
        ids = convert_to_tensor(segment_ids)
        if num_segments is None and ids.data is not None:
            num_segments = int(ids.data.max(initial=-1)) + 1
        return op(data, ids, None if num_segments is None else int(num_segments))

    return adapted(reduce, 1, same)


segment_max = _by_segment(ops.segment_max)
segment_min = _by_segment(ops.segment_min)
segment_prod = _by_segment(ops.segment_prod)
segment_sum = _by_segment(ops.segment_sum)
