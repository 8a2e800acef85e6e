"""CTC decoding: from the scores of a model that was trained with `ctc_loss` to label sequences."""

from collections import defaultdict
from typing import Any

import numpy as np

from keras_mirrored.src.ops.promotion import known
from keras_mirrored.src.tensors import cast, convert_to_tensor
from mirrored import ops
from mirrored.graph.normalization import widen
from mirrored.graph.tensor import Array, Tensor
from mirrored.ops.checks import one_of


def ctc_decode(
    inputs: Any,
    sequence_lengths: Any,
    strategy: str = "greedy",
    beam_width: int = 100,
    top_paths: int = 1,
    merge_repeated: bool = True,
    mask_index: int | None = 0,
) -> tuple[Tensor, Tensor]:
    """The labels as (paths, batch, steps), padded with -1, and their scores as (batch, paths)."""
    scores, lengths = widen(convert_to_tensor(inputs)), cast(sequence_lengths, "int32")
    blank = scores.shape[-1] - 1 if mask_index is None else mask_index
    if one_of("strategy", strategy, ["greedy", "beam_search"]) == "greedy":
        return _greedy(scores, lengths, merge_repeated, blank)
    rows, counts = (known(x, "ctc_decode") for x in (ops.log_softmax(scores), lengths))
    labels, totals = np.full((top_paths, *rows.shape[:2]), -1), np.full((len(rows), top_paths), -np.inf)
    for row, count in enumerate(counts):
        for rank, (path, total) in enumerate(_beam_search(rows[row, :count], beam_width, blank)[:top_paths]):
            labels[rank, row, : len(path)], totals[row, rank] = path, total
    return cast(labels, "int32"), cast(totals, scores.dtype)


def _greedy(scores: Tensor, lengths: Tensor, merge_repeated: bool, blank: int) -> tuple[Tensor, Tensor]:
    best, counted = ops.argmax(scores, -1), ops.arange(scores.shape[1]) < lengths[:, None]
    kept = counted & (best != blank)
    if merge_repeated:
        kept &= best != ops.pad(best, [(0, 0), (1, 0)], constant_values=-1)[:, :-1]
    labels = ops.take_along_axis(ops.where(kept, best, -1), ops.argsort(ops.cast(~kept, "int32")), 1)
    return labels[None], -ops.sum(ops.where(counted, ops.max(scores, -1), 0), 1, keepdims=True)


def _beam_search(steps: Array, width: int, blank: int) -> list[tuple[tuple[int, ...], float]]:
    """Prefix beam search, likeliest first. Each prefix has two log-probabilities: ending in a blank, or in a label."""
    beam: dict[tuple[int, ...], Array] = {(): np.array([0, -np.inf])}
    for scores in steps:
        grown: dict[Any, Array] = defaultdict(lambda: np.full(2, -np.inf))
        for path, (after_blank, after_label) in beam.items():
            either = np.logaddexp(after_blank, after_label)
            ways = [(path, 0, either + scores[blank])] + [(path, 1, after_label + scores[last]) for last in path[-1:]]
            ways += [
                ((*path, label), 1, score + (after_blank if path[-1:] == (label,) else either))
                for label, score in enumerate(scores)
                if label != blank
            ]
            for longer, ending, score in ways:
                grown[longer][ending] = np.logaddexp(grown[longer][ending], score)
        beam = dict(sorted(grown.items(), key=lambda item: -np.logaddexp(*item[1]))[:width])
    return [(path, float(np.logaddexp(*ends))) for path, ends in beam.items()]
