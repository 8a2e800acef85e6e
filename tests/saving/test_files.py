import copy
import functools
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest

from mirrored import layers, losses, mixed_precision, ops, optimizers, saving
from mirrored.layers import Dense, Input
from mirrored.models import Model, Sequential, load_model, model_from_json
from tests.helpers import replicas

FILES = Path(__file__).with_name("files")


@pytest.fixture(params=["m.h5", "m.keras"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def data(rng):
    return tuple(rng.normal(size=(2, 8, 3)).astype("float32"))


def small(optimizer="adam"):
    hidden = [Dense(4, "tanh", name="a"), layers.BatchNormalization(name="b"), layers.Dropout(0.25, name="c")]
    model = Sequential([Input((3,), name="x"), *hidden, Dense(3, name="d")], name="small")
    model.compile(optimizer, "mse")
    return model


def train(model, data):
    model.fit(*data, batch_size=4, shuffle=False, verbose=0)
    return [v.numpy() for v in model.weights + model.optimizer.variables + model.optimizer.loss_scale_variables]


@pytest.mark.parametrize(
    "name", ["format_1.h5", *(f"format_{number}.{end}" for number in (2, 3) for end in ("h5", "keras", "weights.h5"))]
)
def test_every_format_opens_whole(name):
    expected = np.load(FILES / f"{name.partition('.')[0]}.npz")
    if "weights" in name:
        model = small() if "2" in name else load_model(FILES / "format_3.h5")
        for variable in model.weights + model.optimizer.variables:
            variable.assign(np.zeros(variable.shape))
        model.optimizer.build(model.trainable_variables)
        model.load_weights(FILES / name)
    else:
        model = load_model(FILES / name)
    state = model.weights + model.optimizer.variables
    assert len(state) == len(expected) - 2
    assert int(model.optimizer.variables[0]) == 3
    for i, variable in enumerate(state):
        np.testing.assert_array_equal(variable.numpy(), expected[f"arr_{i}"])
    np.testing.assert_allclose(model(expected["x"]), expected["predictions"], atol=1e-6)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_training_goes_on_as_if_unbroken(policy, path, data, backend):
    mixed_precision.set_global_policy(policy)
    with replicas(backend, 2):
        model, twin = small(), small()
        train(model, data)
        model.save(path)
        model.save_weights(path.with_name("m.weights.h5"))
        twin.optimizer.build(twin.trainable_variables)
        twin.load_weights(path.with_name("m.weights.h5"))
        mixed_precision.set_global_policy("float32")
        others = [twin, load_model(path), copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        expected = train(model, data)
        for other in others:
            np.testing.assert_equal(train(other, data), expected)


def test_a_file_is_the_same_on_any_number_of_replicas(tmp_path, data):
    def layout(count):
        with replicas("cpu", count):
            train(model := small(), data)
        model.save(tmp_path / "m.h5")
        found = []
        with h5py.File(tmp_path / "m.h5") as file:
            file.visititems(lambda name, item: found.append((name, getattr(item, "shape", None))))
            return found, dict(file.attrs)

    assert layout(1) == layout(4)


def test_slots_survive_freezing_between_training_and_saving(path, data):
    train(model := small(optimizers.LossScaleOptimizer(optimizers.Adam())), data)
    model.layers[0].trainable = False
    model.save(path)
    np.testing.assert_equal(train(load_model(path), data), train(model, data))


def test_a_large_array_of_odd_size(path):
    (model := Sequential([Input((1031,)), Dense(1033)])).save(path)
    np.testing.assert_equal(load_model(path).get_weights(), model.get_weights())


def test_without_the_optimizer(path):
    small().save(path, include_optimizer=False)
    assert not load_model(path).compiled
    small().save(path)
    assert not load_model(path, compile=False).compiled
    with pytest.raises(FileExistsError):
        small().save(path, overwrite=False)


class Tower(Model):
    def __init__(self, body):
        super().__init__()
        self.body, self.attention = body, layers.MultiHeadAttention(2, 2)

    def build(self, input_shape):
        self.gain = self.add_weight(input_shape[-1:], "random_normal")

    def call(self, x):
        return self.attention(self.body(x * self.gain), x)


def test_a_subclass_with_frozen_parts(path, rng):
    model, x = Tower(Sequential([Dense(3), Dense(3)])), rng.normal(size=(2, 4, 3))
    expected = model(x)
    model.attention.key_dense.trainable = False
    model.save(path)
    with pytest.raises(ValueError, match=r"m\.(h5|keras).*'Tower'.*custom_objects"):
        load_model(path)
    loaded = load_model(path, {"Tower": Tower})
    np.testing.assert_array_equal(loaded(x), expected)
    assert len(loaded.non_trainable_weights) == 2


@saving.register_keras_serializable("tests")
class Twice(layers.Layer):
    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner

    def call(self, x):
        return self.inner(self.inner(x))

    def get_config(self):
        return super().get_config() | {"inner": saving.serialize_keras_object(self.inner)}

    @classmethod
    def from_config(cls, config):
        return cls(saving.deserialize_keras_object(config.pop("inner")), **config)


def cubic(y_true, y_pred):
    return ops.mean(abs(y_true - y_pred) ** 3, -1)


def test_your_own_objects_and_layers_shared_across_models(path, data):
    shared, x = Dense(3), Input((3,))
    model = Model(x, Sequential([shared, Dense(3)])(Twice(shared)(x))[:, [2, 0, 1]] * 2)
    model.compile("sgd", cubic, metrics=[losses.Huber()])
    model.save(path)
    with pytest.raises(ValueError, match=r"'cubic'.*compile=False"):
        load_model(path)
    loaded = load_model(path, {"cubic": cubic})
    assert len(loaded.weights) == 4
    np.testing.assert_equal(train(loaded, data), train(model, data))
    again = model_from_json(model.to_json())
    again.set_weights(model.get_weights())
    np.testing.assert_array_equal(again(data[0]), model(data[0]))


class Holder(layers.Layer):
    def __init__(self, option):
        super().__init__()

    def call(self, x):
        return x


class Forgetful(Holder):
    def get_config(self):
        return {}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.Activation(lambda x: x, name="odd"), "'odd' uses an anonymous function"),
        (lambda: layers.Activation(functools.partial(ops.elu, alpha=2)), "anonymous function"),
        (lambda: Holder({1, 2}), "holds a set"),
        (lambda: Forgetful(1), "does not fit its `get_config`"),
    ],
)
def test_what_could_not_be_loaded_warns_and_keeps_the_weights(make, message, path):
    model, other = (Sequential([Input((3,)), Dense(2), make()]) for _ in range(2))
    with pytest.warns(UserWarning, match=message):
        model.save(path)
    with pytest.raises(ValueError, match="Cannot load"):
        load_model(path, {"Holder": Holder, "Forgetful": Forgetful})
    other.load_weights(path)
    np.testing.assert_equal(other.get_weights(), model.get_weights())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_deep_graph_is_copied_whole(duplicate, data):
    y = x = Input((3,))
    for _ in range(150):
        y = Dense(3, "tanh")(y) + y
    model = Model(x, y)
    twin, expected = duplicate(model), model(data[0])
    model.set_weights([w * 0 for w in model.get_weights()])
    np.testing.assert_array_equal(Model(twin.input, twin.output * 1)(data[0]), expected)


def test_names_that_fit_no_format(tmp_path):
    with pytest.raises(ValueError, match="must end in"):
        small().save(tmp_path / "m.pkl")
    with pytest.raises(ValueError, match="save_weights"):
        small().save(tmp_path / "m.weights.h5")
    small().save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="load_weights"):
        load_model(tmp_path / "m.weights.h5")
