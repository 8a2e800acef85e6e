"""With `sync_batch_norm=False`, each replica normalizes by its own rows."""

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, layers, ops, optimizers
from mirrored.compiler.pipeline import shard_rows
from mirrored.compiler.program import MAIN_STREAM
from tests.helpers import replicas
from tests.test_promises import Neighbours, assert_close, assert_mirrored


class ByShards(layers.BatchNormalization):
    """What the replicas should compute, on one device and with the chain rule's own gradient."""

    count = 1

    def call(self, inputs, training=None, mask=None):
        whole = super().call(inputs, training, mask)
        if not training:
            return whole
        kept = ops.ones_like(inputs) * (1 if mask is None else ops.cast(mask, "float32")[..., None])
        parts = []
        for rows in filter(None, shard_rows(len(inputs), self.count)):
            x, weight = inputs[rows.start : rows.stop], kept[rows.start : rows.stop]
            weight = weight / ops.maximum(ops.sum(weight, (0, 1)), 1)
            mean = ops.sum(x * weight, (0, 1))
            parts.append((x - mean) * ops.rsqrt(ops.sum((x - mean) ** 2 * weight, (0, 1)) + self.epsilon))
        return ops.concatenate(parts) * self.gamma + self.beta


def trained(normalization, strategy, masked, mixes_rows):
    mirrored.utils.set_random_seed(1)
    rng = np.random.default_rng(2)
    stack = [layers.Embedding(6, 4, "glorot_uniform", mask_zero=masked), normalization(epsilon=0.1)]
    stack += [layers.Dense(4, "tanh"), normalization(epsilon=0.1), layers.GlobalAveragePooling1D()]
    model = mirrored.Sequential([mirrored.Input((5,), dtype="int32"), *stack, *[Neighbours()][:mixes_rows]])
    model.compile(optimizers.SGD(0.05), "mse")
    x, y = rng.integers(0, 6, (16, 5)) | [1, 0, 0, 0, 0], rng.normal(size=(16, 4))
    with strategy:  # uneven shards, and then an empty one
        history = model.fit(x, y, 7, epochs=3, verbose=0)
    return model, [*model.get_weights(), history.history["loss"]]


def apart(backend, count):
    return MirroredStrategy(replicas(backend, count).devices, sync_batch_norm=False)


@pytest.mark.parametrize(("masked", "mixes_rows"), [(False, False), (True, False), (False, True)])
def test_each_replica_goes_by_its_own_rows(backend, masked, mixes_rows, monkeypatch):
    monkeypatch.setattr(ByShards, "count", 3)
    model, got = trained(layers.BatchNormalization, apart(backend, 3), masked, mixes_rows)
    assert_close(got, trained(ByShards, replicas("cpu"), masked, mixes_rows)[1])
    assert_mirrored(model, 3)
    synchronized = trained(layers.BatchNormalization, replicas("cpu"), masked, mixes_rows)[1]
    assert not np.allclose(got[0], synchronized[0], atol=1e-3)


def test_no_product_waits_for_another_replica():
    def waits(strategy):
        model = trained(layers.BatchNormalization, strategy, False, False)[0]
        program = next(iter(model._programs.function("train")._steps.values())).program
        return sum(i.op == "copy" and i.stream.role == MAIN_STREAM for i in program.instructions)

    assert waits(apart("cpu", 2)) == 0 < waits(replicas("cpu", 2))


def test_one_replica_is_unchanged():
    results = [trained(layers.BatchNormalization, s, False, False)[1] for s in (apart("cpu", 1), replicas("cpu"))]
    assert_close(*results, tolerance=0)


def test_the_option_is_checked_and_shown():
    assert repr(apart("cpu", 2)) == "MirroredStrategy(['cpu', 'cpu'], sync_batch_norm=False)"
    with pytest.raises(ValueError, match="True or False, but got 'no'"):
        MirroredStrategy(["cpu"], sync_batch_norm="no")


class NormalizedCell(layers.Layer):
    state_size = 3

    def __init__(self):
        super().__init__()
        self.dense, self.norm = layers.Dense(3), layers.BatchNormalization()

    def call(self, x, states, training=False):
        h = self.norm(self.dense(x + states[0]), training=training)
        return h, [h]


def test_the_backward_pass_of_a_loop_uses_each_replicas_own_statistics(backend, rng):
    def trained(unroll):
        mirrored.utils.set_random_seed(0)
        model = mirrored.Sequential([mirrored.Input((4, 3)), layers.RNN(NormalizedCell(), unroll=unroll)])
        model.compile("sgd", "mse")
        with MirroredStrategy(replicas(backend, 2).devices, sync_batch_norm=False):
            model.train_on_batch(x, x[:, 0])
        return model.get_weights()

    x = rng.normal(size=(9, 4, 3))
    for got, wanted in zip(trained(False), trained(True), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-6)
