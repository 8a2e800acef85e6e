import numpy as np
import pytest

import mirrored
from mirrored import layers, mixed_precision, optimizers
from tests.helpers import replicas
from tests.test_promises import assert_mirrored, dense, residual, train, transformer


def state(model):
    return [variable.numpy() for variable in (*model.weights, *model.optimizer.variables)]


def loss_scale(model):
    return float(model.optimizer.loss_scale_variables[1])


def half_model(rng):
    mixed_precision.set_global_policy("mixed_float16")
    model, x = dense(rng)
    model.compile(optimizers.LossScaleOptimizer(optimizers.Adam(), initial_scale=256.0), "mse")
    return model, x[:8], rng.normal(size=(8, 3))


@pytest.mark.parametrize(("policy", "precision"), [("mixed_float16", 2**-11), ("mixed_bfloat16", 2**-8)])
@pytest.mark.parametrize("build", [residual, transformer])
def test_half_precision_follows_float32(backend, build, policy, precision):
    _, wanted = train(build, replicas("cpu"), epochs=1)
    mixed_precision.set_global_policy(policy)
    optimizer = optimizers.LossScaleOptimizer(optimizers.SGD(0.02, momentum=0.5), initial_scale=1024.0)
    model, got = train(build, replicas(backend, 2), optimizer, epochs=1)
    assert {weight.dtype for weight in model.weights} == {"float32"}
    assert not np.array_equal(got[0], wanted[0])
    for a, b in zip(got[: len(model.weights)], wanted, strict=False):
        np.testing.assert_allclose(a, b, rtol=0, atol=8 * precision)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("spoiled", ["x", "y"])
def test_a_step_that_overflows_on_one_replica_changes_nothing_on_any(backend, rng, count, spoiled):
    model, x, y = half_model(rng)
    bad = {"x": x.copy(), "y": y.copy()}
    bad[spoiled][-1] = 1e9
    with replicas(backend, count):
        model.fit(x, y, verbose=0)
        before = state(model)
        model.fit(**bad, shuffle=False, verbose=0)
        for a, b in zip(state(model), before, strict=True):
            np.testing.assert_array_equal(a, b)
        assert loss_scale(model) == 128
        assert_mirrored(model, count)
        model.fit(x, y, verbose=0)
        assert int(model.optimizer.iterations) == 2
        assert np.isfinite(model.predict(x, verbose=0)).all()


def test_a_collapsed_loss_scale_stops_training(backend, rng):
    model, x, y = half_model(rng)
    with replicas(backend, 2), pytest.raises(ValueError, match="scale"):
        model.fit(x * np.nan, y, epochs=50, verbose=0)
    assert loss_scale(model) == 1


def test_half_copies_follow_the_weights(backend, rng):
    model, x, y = half_model(rng)
    with replicas(backend, 2):
        doubled = [2 * weight for weight in model.get_weights()]
        for change in (lambda: model.fit(x, y, epochs=30, verbose=0), lambda: model.set_weights(doubled)):
            before = model.predict(x, verbose=0)
            change()
            after = model.predict(x, verbose=0)
            assert np.abs(after - before).max() > 0.05
            np.testing.assert_allclose(after, model(x), atol=0.01)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_labels_tokens_and_sums_stay_exact(backend, policy):
    """Neither half type can hold 3001, or count past 2048."""
    mixed_precision.set_global_policy(policy)
    model = mirrored.Sequential([mirrored.Input(()), layers.Embedding(3003, 3003)])
    model.set_weights([np.eye(3003) * 20])
    model.compile("sgd", mirrored.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    tokens = np.tile(np.float32([2999, 3001, 3002]), 1001)
    with replicas(backend, 2):
        loss, accuracy = model.evaluate(tokens, tokens, batch_size=3003, verbose=0)
    assert accuracy == 1
    assert loss == pytest.approx(3002 * np.exp(-20), rel=0.05)


def test_a_plain_half_policy_is_refused():
    with pytest.raises(ValueError, match="mixed_float16"):
        mixed_precision.set_global_policy("float16")
