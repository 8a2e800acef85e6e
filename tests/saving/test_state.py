import h5py
import numpy as np
import pytest

from mirrored import GradientTape, Input, Model, Sequential, layers, metrics, ops, optimizers, random
from mirrored.saving.state import read_extra, read_state, write_state
from mirrored.variables import NonRevertibleVariable, Variable
from tests.helpers import replicas


class Rivals(Model):
    """Nothing here could be put in a config."""

    def __init__(self, width=3):
        super().__init__()
        self.first, self.second, self.drop = layers.Dense(width), layers.Dense(3), layers.Dropout(0.5)
        self.rules = [optimizers.LossScaleOptimizer(optimizers.Adam()), optimizers.RMSprop()]
        self.error = metrics.Mean("error")
        self.compile()

    def train_step(self, x):
        for rule, layer in zip(self.rules, (self.first, self.second), strict=True):
            with GradientTape() as tape:
                noisy = self.drop(x + random.normal(x.shape), training=True)
                loss = ops.mean((self.second(self.first(noisy)) - x) ** 2)
                scaled = rule.scale_loss(loss)
            rule.apply(tape.gradient(scaled, layer.weights), layer.weights)
        return {"error": self.error(loss)}


def trained(model, x):
    model.fit(x, batch_size=4, shuffle=False, verbose=0)
    slots = [v for rule in model.rules for v in rule.variables + rule.loss_scale_variables]
    return [v.numpy() for v in model.weights + slots]


def test_a_new_model_goes_on_bit_for_bit(tmp_path, rng, backend):
    x, path = rng.normal(size=(8, 3)).astype("float32"), tmp_path / "backup.h5"
    with replicas(backend, 2):
        trained(model := Rivals(), x)
        write_state(path, model, {"epoch": 1, "best": float("inf")}, {"best/0": x}, model.error.variables)
        error, expected = float(model.error.result()), trained(model, x)
        extra, arrays = read_state(path, fresh := Rivals(), fresh.error.variables)
        assert float(fresh.error.result()) == error
        np.testing.assert_equal(trained(fresh, x), expected)
    assert extra == read_extra(path) == {"epoch": 1, "best": float("inf")}
    np.testing.assert_equal(arrays, {"best/0": x})


def test_another_model_is_refused_unchanged(tmp_path, rng):
    x, path = rng.normal(size=(8, 3)).astype("float32"), tmp_path / "backup.h5"
    trained(model := Rivals(), x)
    write_state(path, model, {})
    for other, message in ((Rivals(width=4), "needs arrays"), (Rivals(), "another kind of optimizer")):
        other.rules[1] = optimizers.RMSprop(momentum=0.9)
        before = trained(other, x)[:4]
        with pytest.raises(ValueError, match=rf"backup\.h5.*{message}"):
            read_state(path, other)
        np.testing.assert_equal(other.get_weights(), before)


def test_an_older_backup_lacks_the_plain_variables_of_metrics(tmp_path):
    model, sums = Sequential([Input((1,)), layers.Dense(1)]), [Variable(1.0), NonRevertibleVariable(2.0)]
    write_state(path := tmp_path / "s.weights.h5", model, {}, sums=[NonRevertibleVariable(5.0)])
    with h5py.File(path, "r+") as file:
        file.attrs["mirrored_format_version"] = 2
    read_state(path, model, sums)
    assert list(map(float, sums)) == [1, 5]
