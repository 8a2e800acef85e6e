"""Large initial values wait until a step needs them, and are then made where they are kept, as they would have been."""

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, initializers, layers, variables
from mirrored.runtime import initial_values
from mirrored.runtime.initial_values import Deferred, Filled, made_ahead
from tests.helpers import replicas


@pytest.fixture
def _small_ones_wait(monkeypatch):
    monkeypatch.setattr(variables, "_LEAST_DEFERRED_ELEMENTS", 1000)


def weights_as_a_step_sees_them(strategy):
    mirrored.utils.set_random_seed(3)
    starts = ["glorot_uniform", "he_normal", "random_normal", "ones", initializers.Constant(0.1)]
    model = mirrored.Sequential([mirrored.Input((67,)), *(layers.Dense(67, kernel_initializer=s) for s in starts)])
    if strategy:
        with strategy:
            model.predict(np.ones((3, 67)), verbose=0)
    return model.get_weights()


@pytest.mark.usefixtures("_small_ones_wait")
@pytest.mark.parametrize(("count", "shards"), [(1, False), (2, False), (3, True)])
@pytest.mark.parametrize("policy", ["mixed_float16", "float64"])
def test_devices_make_the_values_that_the_host_would(backend, count, shards, policy, monkeypatch):
    mirrored.mixed_precision.set_global_policy(policy)
    wanted = weights_as_a_step_sees_them(None)
    monkeypatch.setattr(initial_values.Uniform, "array", None)
    got = weights_as_a_step_sees_them(MirroredStrategy(replicas(backend, count).devices, shard_weights=shards))
    np.testing.assert_equal(got, wanted)


@pytest.mark.usefixtures("_small_ones_wait")
def test_on_several_fake_cards(machine):
    machine(3, computes=True)
    got = weights_as_a_step_sees_them(MirroredStrategy(shard_weights=True))
    np.testing.assert_equal(got, weights_as_a_step_sees_them(None))


@pytest.mark.parametrize(
    ("initializer", "last"),
    [
        (initializers.GlorotUniform(seed=7), -0.024590924),
        (initializers.RandomNormal(seed=7), -0.004870672),
        (initializers.HeNormal(seed=7), -0.004894248),
    ],
)
def test_a_seed_gives_the_values_of_the_first_release(initializer, last):
    variable = mirrored.Variable(initializer, (1024, 512))
    assert variable.storage.deferred
    assert variable.numpy()[-1, -1] == np.float32(last)


def test_a_value_that_waits_is_the_one_of_the_time_that_its_variable_was_made():
    early, late = (initializers.GlorotUniform(mirrored.random.SeedGenerator(1)) for _ in range(2))
    first, second = (mirrored.Variable(late, (1024, 512)) for _ in range(2))
    late.scale = 9.0
    np.testing.assert_equal([second.numpy(), first.numpy()][::-1], [early((1024, 512)).numpy() for _ in range(2)])


def test_attentions_kernels_wait_too():
    x, attention = mirrored.Input((4, 512)), layers.MultiHeadAttention(8, 64, use_bias=False)
    attention(x, x)
    assert all(weight.storage.deferred for weight in attention.weights)


def test_subclasses_and_arrays_of_options_do_not_wait():
    class Doubled(initializers.Ones):
        def __call__(self, shape, dtype=None):
            return 2 * super().__call__(shape, dtype)

    by_column = initializers.RandomUniform(np.arange(512.0), np.arange(512.0) + 1)
    doubled, ramp = (mirrored.Variable(initializer, (1024, 512)) for initializer in (Doubled(), by_column))
    assert not doubled.storage.deferred
    assert not ramp.storage.deferred
    assert (doubled.numpy() == 2).all()


def test_threads_keep_only_a_few_values_ahead(monkeypatch):
    monkeypatch.setattr(initial_values, "thread_count", lambda: 8)
    started, make = [], Filled.array
    monkeypatch.setattr(Filled, "array", lambda recipe, *spec: started.append(recipe) or make(recipe, *spec))
    for number, value in enumerate(made_ahead([Deferred((9,), np.dtype("float32"), Filled(n)) for n in range(32)])):
        assert value[0] == number
        assert len(started) <= number + 4
