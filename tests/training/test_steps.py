import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mirrored import losses, metrics, ops, optimizers
from mirrored.runtime.function import Function
from mirrored.tape import GradientTape
from mirrored.training.steps import Trainable
from tests.helpers import replicas


class Linear(Trainable):
    def __init__(self, units=3, **kwargs):
        super().__init__(**kwargs)
        self.units = units

    def build(self, shape):
        start = np.random.default_rng(1).normal(size=(shape[-1], self.units))
        self.kernel = self.add_weight(shape=start.shape, initializer="zeros").assign(start)

    def call(self, x):
        return x @ self.kernel


class TwoHeads(Linear):
    output_names = ("value", "kind")

    def call(self, x):
        y = x @ self.kernel
        return [y[:, :1], ops.softmax(y)]


def run(step, *batches, backend="cpu", count=1):
    function = Function(step, replicas(backend, count).devices)
    return [function(batch) for batch in batches][-1]


@pytest.fixture
def x(rng):
    return rng.normal(size=(8, 4)).astype("float32")


@pytest.fixture
def labels(rng):
    return rng.integers(3, size=8, dtype="int32")


@pytest.mark.parametrize("count", [1, 3])
def test_training_is_gradient_descent_and_logs_weigh_batches_by_size(rng, x, backend, count):
    model, y = Linear(), rng.normal(size=(8, 3)).astype("float32")
    model(x)
    kernel, total = model.kernel.numpy(), 0
    model.compile(optimizers.SGD(0.1), "mse")
    batches = [(x[:6], y[:6]), (x[6:], y[6:])]
    logs = run(model.train_step, *batches, backend=backend, count=count)
    for inputs, targets in batches:
        error = inputs @ kernel - targets
        total += (error**2).mean(-1).sum()
        kernel -= 0.1 * 2 * inputs.T @ error / error.size
    assert_allclose(model.kernel, kernel, atol=1e-5)
    assert_allclose(logs["loss"], total / 8, rtol=1e-5)


@pytest.mark.parametrize("by_name", [True, False])
def test_several_outputs(rng, x, labels, by_name):
    def spec(value, kind):
        return {"kind": kind, "value": value} if by_name else [value, kind]

    model, weights = TwoHeads(), rng.random(8, "float32")
    accuracy = spec(None, ["accuracy"])
    model.compile("sgd", spec("mae", "sparse_categorical_crossentropy"), spec(2, 0.5), accuracy, accuracy)
    logs = run(model.test_step, (x, spec(x[:, 0], labels), spec(weights * 3, weights)))
    value, kind = (y.numpy() for y in model(x))
    value_loss = np.mean(abs(value[:, 0] - x[:, 0]) * weights * 3)
    kind_loss = np.mean(-np.log(kind[range(8), labels]) * weights)
    hits = kind.argmax(-1) == labels
    assert logs == pytest.approx(
        {
            "loss": 2 * value_loss + 0.5 * kind_loss,
            "value_loss": value_loss,
            "kind_loss": kind_loss,
            "kind_accuracy": hits.mean(),
            "kind_weighted_accuracy": np.average(hits, weights=weights),
        },
        rel=1e-5,
    )
    model.reset_metrics()
    assert not any(model.get_metrics_result().values())


@pytest.mark.parametrize(
    ("units", "shape", "kind"),
    [
        (1, (8,), metrics.BinaryAccuracy),
        (3, (8,), metrics.SparseCategoricalAccuracy),
        (3, (8, 1), metrics.SparseCategoricalAccuracy),
        (3, (8, 3), metrics.CategoricalAccuracy),
    ],
)
def test_accuracy_follows_the_shapes(x, units, shape, kind):
    model = Linear(units)
    model.compile(loss="crossentropy", metrics=["acc"])
    assert list(model.test_step((x, np.ones(shape, "float32")))) == ["loss", "acc"]
    assert type(model.metrics[1].metrics[0]) is kind


def test_a_users_step_with_its_own_tracker_and_no_compiled_loss(x):
    class Shrinking(Linear):
        def __init__(self):
            super().__init__()
            self.size = metrics.Mean("size")

        def train_step(self, data):
            with GradientTape() as tape:
                loss = ops.mean(ops.square(self(data)))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"size": self.size(loss)}

    model = Shrinking()
    model.compile()
    first = run(model.train_step, x)["size"]
    model.reset_metrics()
    assert model.size.count == 0
    assert run(model.train_step, x, count=2)["size"] < first


def test_compute_loss_and_metrics_can_be_overridden(x):
    class Own(Linear):
        tracker = metrics.Mean("own")
        metrics = property(lambda self: [self.tracker])

        def compute_loss(self, x, y, y_pred, sample_weight):
            return self.tracker(ops.sum(y_pred))

    model = Own()
    model.compile()
    assert run(model.test_step, x) == pytest.approx({"own": model(x).numpy().sum()}, rel=1e-5)


def test_losses_of_layers_suffice(x):
    class Penalized(Linear):
        def call(self, x):
            self.add_loss(ops.sum(x))
            return x @ self.kernel

    model = Penalized()
    model.compile()
    assert_allclose(run(model.test_step, x)["loss"], x.sum(), rtol=1e-5)


def test_a_nested_models_compiled_metrics_stay_its_own():
    outer = Linear()
    outer.inner = Linear()
    outer.inner.compile(loss="mse", metrics=[metrics.MeanAbsoluteError()])
    outer.compile(loss="mse")
    assert outer.metrics_names == ["loss"]


@pytest.mark.parametrize(
    ("policy", "auto", "scaled"),
    [("mixed_float16", True, True), ("mixed_float16", False, False), ("mixed_bfloat16", True, False)],
)
def test_float16_turns_loss_scaling_on(policy, auto, scaled):
    model = Linear(dtype=policy)
    model.compile("adam", "mse", auto_scale_loss=auto)
    assert bool(model.optimizer.loss_scale_variables) == scaled


def test_scaling_saves_gradients_that_would_underflow(x, backend):
    changes = []
    for policy in "float32", "mixed_float16":
        model = Linear(dtype=policy)
        model(x)
        before = model.kernel.numpy()
        model.compile(optimizers.SGD(1e7), "mse", loss_weights=1e-8)
        run(model.train_step, (x, x[:, :3]), backend=backend, count=2)
        changes.append(model.kernel.numpy() - before)
    assert_allclose(*changes, atol=0.01 * abs(changes[0]).max())


def test_the_compile_config_round_trips(x, labels):
    model, again = TwoHeads(), TwoHeads()
    loss = {"value": losses.mean_squared_error, "kind": losses.SparseCategoricalCrossentropy(reduction="sum")}
    model.compile(optimizers.Adam(0.5), loss, [1, 2], [["mae"], [metrics.SparseCategoricalAccuracy("hits")]])
    again.compile_from_config(json.loads(json.dumps(model.get_compile_config())))
    assert again.get_compile_config() == model.get_compile_config()
    batch = x, [x[:, 0], labels]
    assert run(again.train_step, batch, batch) == run(model.train_step, batch, batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has no loss"),
        ({"loss": {"valu": "mse"}}, "valu.*named.*value"),
        ({"loss": ["mse"]}, "1 entries, but the model has 2 outputs"),
        ({"loss": "mse"}, "`y` is one array"),
        ({"metrics": "mae"}, "must be a list"),
    ],
)
def test_mistakes_are_explained(x, options, message):
    def attempt(model):
        model.compile(**options)
        model.test_step((x, x[:, 0]))

    with pytest.raises(ValueError, match=message):
        attempt(TwoHeads())
