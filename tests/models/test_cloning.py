import numpy as np
import pytest

from mirrored import Input, Model, Sequential, layers, ops
from mirrored.devices.discovery import list_devices
from mirrored.models import clone_model, multi_gpu_model


class Unregistered(layers.Layer):
    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner

    def call(self, x):
        return self.inner(x) + 1


class Subclass(Model):
    def __init__(self, units):
        super().__init__()
        self.dense = layers.Dense(units)

    def call(self, x):
        return self.dense(x)


def graph():
    x, shared = Input((3,)), layers.Dense(3, lambda x: x * 3)
    inner = Sequential([shared, Unregistered(layers.Dense(3, lambda x: x - 2))])
    return Model({"x": x}, [ops.mean(inner(shared(x)) * 2, axis=1), x])


def stack():
    return Sequential([Input((3,)), layers.Dense(2, trainable=False), layers.Dense(2)])


@pytest.mark.parametrize("make", [graph, stack, lambda: Subclass(2)])
def test_a_clone_is_alike_but_for_its_weights(make, rng):
    model, x = make(), rng.normal(size=(4, 3))
    expected, clone = model(x), clone_model(model)
    clone(x)
    assert not set(clone.weights) & set(model.weights)
    assert [w.trainable for w in clone.weights] == [w.trainable for w in model.weights]
    assert not np.array_equal(clone.get_weights()[0], model.get_weights()[0])
    clone.set_weights(model.get_weights())
    np.testing.assert_equal(np.asarray(clone(x)[0]), np.asarray(expected[0]))


def test_clone_and_call_functions(rng):
    x, other = Input((3,)), Input((3,))
    model, data = Model(x, stack()(x)), rng.normal(size=(4, 3))
    doubled = clone_model(model, other, lambda layer: layer, lambda layer, x: layer(x) * 2)
    assert doubled.input is other
    np.testing.assert_allclose(doubled(data), model(data) * 2)
    seen = []
    clone_model(model, clone_function=lambda layer: seen.append(type(layer)) or layer, recursive=True)
    assert seen == [layers.Dense] * 2
    with pytest.raises(ValueError, match="takes no options"):
        clone_model(Subclass(2), other)


def test_multi_gpu_model_binds_the_model_itself(rng):
    model = stack()
    assert multi_gpu_model(model, ["cpu"] * 3) is model
    model.predict(rng.normal(size=(4, 3)), verbose=0)
    assert len(model._programs.placement.devices) == 3
    with pytest.raises(ValueError, match="number of visible GPUs"):
        multi_gpu_model(model, len(list_devices("gpu")) + 1)
