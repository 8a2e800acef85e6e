"""Logits that are computed a chunk of rows at a time are never held whole, and change no result."""

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, layers, losses, metrics, ops
from mirrored.compiler import chunked_logits, sharding
from mirrored.compiler.check import check
from mirrored.devices import links, memory
from tests.compiler.orders import run_in_random_order
from tests.helpers import replicas
from tests.test_promises import assert_close

WORDS, STEPS, WIDTH, BATCH = 203, 37, 6, 4
LOGITS_BYTES = 4 * BATCH * STEPS * WORDS


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_logits, "_LEAST_CHUNK_BYTES", LOGITS_BYTES // 10)
    monkeypatch.setattr(sharding, "_LEAST_SHARDED_ELEMENTS", 8)


class Tied(layers.Layer):
    def __init__(self, table):
        super().__init__()
        self.table, self.supports_masking = table, True

    def call(self, x):
        return x @ ops.transpose(self.table.embeddings)


def language_model(head="tied", loss=None, scores=("accuracy",)):
    mirrored.utils.set_random_seed(0)
    ids, table = mirrored.Input((STEPS,), dtype="int32"), layers.Embedding(WORDS, WIDTH, "he_normal", mask_zero=True)
    x = layers.Dropout(0.1)(layers.Dense(WIDTH, "tanh")(table(ids)))
    model = mirrored.Model(ids, Tied(table)(x) if head == "tied" else layers.Dense(WORDS, head)(x))
    loss = loss or losses.SparseCategoricalCrossentropy(from_logits=head != "softmax")
    model.compile(mirrored.optimizers.SGD(0.5), loss, weighted_metrics=list(scores))
    return model


def text(one_hot=False):
    """Two batches and a short one, padded with zeros, and a weight for each token."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(1, WORDS, (2, 2 * BATCH + 3, STEPS))
    x *= np.arange(STEPS) < rng.integers(9, STEPS, (len(x), 1))
    return x, np.eye(WORDS, dtype="float32")[y] if one_hot else y, rng.random(x.shape, "float32")


def trained(strategy, x, y, weights, **options):
    with strategy:
        model = language_model(**options)
        history = model.fit(x, y, BATCH, sample_weight=weights, verbose=0).history
        scores = model.evaluate(x[:BATCH], y[:BATCH], sample_weight=weights[:BATCH], verbose=0)
        return model, [*history.values(), scores, *model.get_weights()]


def saving(backend, count, **options):
    return MirroredStrategy(replicas(backend, count).devices, recompute=True, **options)


def root_mean_square(y_true, y_pred):
    """Each row's gradient depends on all the others."""
    each = losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)
    return each * ops.rsqrt(ops.mean(each**2))


CASES = {
    "tied": (1, {}, {}),
    "tied and sharded": (3, {"shard_weights": True}, {}),
    "a bias and a softmax": (2, {}, {"head": "softmax"}),
    "smoothed": (2, {}, {"loss": losses.SparseCategoricalCrossentropy(True, ignore_class=3, label_smoothing=0.1)}),
    "one-hot": (2, {}, {"head": None, "loss": losses.CategoricalCrossentropy(from_logits=True)}),
    "two passes": (2, {}, {"loss": root_mean_square}),
}


@pytest.mark.parametrize("case", CASES)
def test_one_answer(backend, case):
    count, how, options = CASES[case]
    data = text(one_hot=case == "one-hot")
    model, got = trained(saving(backend, count, **how), *data, **options)
    assert_close(got, trained(replicas("cpu"), *data, **options)[1])
    step, *_ = model._programs.function("train")._steps.values()
    check(step.program, links.usable(model._programs.placement))
    assert step.program.policy.chunks_logits
    made = (y.nbytes for instruction in step.program.instructions for y in instruction.outputs)
    assert max(made) < LOGITS_BYTES / min(count, 2) / 2  # of three replicas, one has half of the rows


def test_metrics_that_rank_the_logits(backend):
    def scores():
        return [metrics.SparseTopKCategoricalAccuracy(50), metrics.SparseCategoricalCrossentropy(from_logits=True)]

    model, got = trained(saving(backend, 2), *text(), scores=scores())
    assert_close(got, trained(replicas("cpu"), *text(), scores=scores())[1])
    assert model.plan(BATCH).chunks_logits


def test_in_half_precision_and_any_order_of_the_streams():
    mirrored.mixed_precision.set_global_policy("mixed_float16")
    (model, got), (twin, _) = (trained(saving("cpu", 1), *text(), head=None) for _ in range(2))
    assert_close(got, trained(replicas("cpu"), *text(), head=None)[1], 1e-3)
    first, second = (next(iter(each._programs.function("train")._steps.values())) for each in (model, twin))
    assert first.program.policy.chunks_logits
    first.run()
    run_in_random_order(second, 1)
    np.testing.assert_equal(model.get_weights(), twin.get_weights())


def test_the_planner_tries_chunks_before_it_recomputes():
    with mirrored.device("cpu") as cpu:
        model = language_model()
        whole = model.plan(100 * BATCH)
        mirrored.release_memory()  # memory that earlier tests left would otherwise be freed under the limit
        mirrored.set_memory_limit(memory.budget_of(cpu).used + whole.bytes_per_device - 1, [cpu])
        try:
            plan = model.plan(100 * BATCH)
        finally:
            memory.lift_limits()
    assert (whole.chunks_logits, plan.chunks_logits, plan.recomputes) == (False, True, False)
    assert plan.temporary_bytes < 100 * LOGITS_BYTES / 2
    assert "in chunks" in repr(plan)


def test_logits_that_are_needed_whole_stay_so():
    def smoothness(y_true, y_pred):
        return ops.mean((y_pred[:, 1:] - y_pred[:, :-1]) ** 2) + root_mean_square(y_true, y_pred)

    model, got = trained(saving("cpu", 2), *text(), loss=smoothness)
    assert_close(got, trained(replicas("cpu"), *text(), loss=smoothness)[1])
    assert not model.plan(BATCH).chunks_logits
    assert model.predict(text()[0], verbose=0).shape == (11, STEPS, WORDS)
