"""Connectionist temporal classification (CTC), for labels that are not aligned with a sequence's steps."""

from typing import Any

from mirrored.graph import indexing
from mirrored.graph.elementwise import broadcast, where
from mirrored.graph.normalization import log_softmax, widen
from mirrored.graph.reductions import reduce
from mirrored.graph.tensor import Tensor
from mirrored.ops.arithmetic import logaddexp
from mirrored.ops.core import cast, to_tensor
from mirrored.ops.creation import arange, full_like
from mirrored.ops.dispatch import operation
from mirrored.ops.reductions import logsumexp
from mirrored.ops.scan import scan
from mirrored.ops.shapes import pad, reshape, stack, swapaxes

_IMPOSSIBLE = -1e5  # stands for log(0). It is finite, so that gradients are too.


def _shifted(x: Tensor, places: int, fill: float) -> Tensor:
    return pad(x, [(0, 0), (places, 0)], constant_values=fill)[:, : x.shape[1]]


@operation
def ctc_loss(target: Any, output: Any, target_length: Any, output_length: Any, mask_index: int = 0) -> Tensor:
    """The CTC loss of each sample: the negative log-probability of its labels, summed over all alignments.

    `target` is `(batch, labels)`, and `output` is `(batch, steps, classes)` logits. `target_length` and `output_length`
    give each sample's length without padding. `mask_index` is the class of the blank. Labels that cannot fit in the
    steps give a loss of about 1e5.
    """
    labels, logits = cast(target, "int32"), widen(to_tensor(output))
    if labels.ndim != 2 or logits.ndim != 3 or len(labels) != len(logits):
        raise ValueError(
            f"ctc_loss needs (batch, labels) and (batch, steps, classes), but got {labels.shape} and {logits.shape}."
        )
    counts, steps = (reshape(cast(length, "int32"), (len(labels), 1)) for length in (target_length, output_length))
    labels = where(arange(labels.shape[1]) < counts, labels, mask_index)
    # The states of a path: a blank, the first label, a blank, and so on, with a blank at the end.
    states = reshape(stack([full_like(labels, mask_index), labels], -1), (len(labels), 2 * labels.shape[1]))
    states = pad(states, [(0, 0), (0, 1)], constant_values=mask_index)
    numbers = arange(states.shape[1])
    may_skip = (numbers % 2 == 1) & (states != _shifted(states, 2, -1))  # equal labels need a blank between them
    scores = indexing.take_along_axis(log_softmax(logits, -1), states[:, None], 2)

    def advance(paths: Tensor, step: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        score, counted = step
        stayed_or_moved = logaddexp(paths, _shifted(paths, 1, _IMPOSSIBLE))
        skipped = where(may_skip, _shifted(paths, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        return where(counted, logaddexp(stayed_or_moved, skipped) + score, paths), None

    start = broadcast(cast(where(numbers == 0, 0, _IMPOSSIBLE), logits.dtype), states.shape)
    counted = (arange(logits.shape[1]) < steps)[..., None]
    paths, _ = scan(advance, start, (swapaxes(scores, 0, 1), swapaxes(counted, 0, 1)))
    is_end = (numbers == 2 * counts) | (numbers == 2 * counts - 1)
    return -logsumexp(where(is_end, paths, reduce("min", paths, 1, keepdims=True) + _IMPOSSIBLE), 1)
