"""Losses, metrics, optimizers and schedules give the same numbers in a mirrored step as on plain arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import mirrored
from mirrored import layers, losses, metrics, ops, optimizers
from mirrored.graph.tensor import as_tensor
from mirrored.optimizers import schedules
from tests.helpers import compiled, replicas

LOSSES = """huber log_cosh msle mape kld poisson cosine_similarity hinge squared_hinge categorical_hinge
    binary_focal_crossentropy categorical_focal_crossentropy dice tversky""".split()  # noqa: SIM905


@pytest.fixture
def batch(rng):
    return np.eye(3, dtype="float32")[rng.integers(3, size=7)], rng.uniform(0.1, 0.9, (7, 3)).astype("float32")


def test_losses_and_their_gradients(backend, batch, rng):
    def values(y, p):
        return [ops.mean(losses.get(name)(y, p)) for name in LOSSES]

    def with_gradients(y, p):
        with mirrored.GradientTape() as tape:
            found = values(y, p)
        return found, [tape.gradient(value, p) for value in found]

    y, p = batch
    found, gradients = compiled(with_gradients, y, p, backend=backend, count=3)
    assert_allclose(found, values(y, p), rtol=1e-5)
    nudge = 1e-6 * rng.normal(size=p.shape)
    above, below = (np.array(values(y, ops.convert_to_tensor(p + d, "float64"))) for d in (nudge, -nudge))
    assert_allclose([np.sum(gradient * nudge) for gradient in gradients], (above - below) / 2, rtol=1e-4)


def test_metrics(backend, batch, rng):
    def make():
        return [
            metrics.AUC(),
            metrics.AUC(curve="PR", multi_label=True),
            metrics.Precision(top_k=2, class_id=1),
            metrics.FalseNegatives([0.3, 0.6]),
            metrics.F1Score("weighted"),
            metrics.OneHotMeanIoU(3),
            metrics.R2Score(num_regressors=1),
            metrics.RootMeanSquaredError(),
            metrics.TopKCategoricalAccuracy(2),
        ]

    traced, weights = make(), rng.random(7, "float32")
    found = compiled(lambda *data: [metric(*data) for metric in traced], *batch, weights, backend=backend, count=3)
    for value, metric in zip(found, make(), strict=True):
        assert_allclose(value, metric(*batch, weights), rtol=1e-5, err_msg=metric.name)


@pytest.mark.parametrize("make", [metrics.Precision, metrics.AUC, metrics.RootMeanSquaredError, metrics.BinaryIoU])
def test_masked_steps_do_not_count(rng, make):
    y, p, mask = rng.integers(2, size=(5, 6, 1)), rng.random((5, 6, 1), "float32"), rng.random((5, 6)) > 0.4
    masked = as_tensor(p)
    masked.mask = as_tensor(mask)
    assert_allclose(make()(y, masked), make()(y[mask], p[mask]), rtol=1e-6)


def test_top_k_counts_ties_as_hits_but_not_nans():
    scores = np.array([[1, 1, 1], [3, 2, 1], [np.nan] * 3], "float32")
    assert metrics.sparse_top_k_categorical_accuracy([2, 2, 2], scores, k=2).numpy().tolist() == [1, 0, 0]
    assert metrics.sparse_top_k_categorical_accuracy([1, 1, 1], scores, 2, True).numpy().tolist() == [1, 0, 0]


def test_optimizers_with_schedules(backend, rng):
    def make():
        every = [
            optimizers.Adagrad(schedules.ExponentialDecay(0.1, 2, 0.5, staircase=True)),
            optimizers.Adadelta(schedules.InverseTimeDecay(1.0, 2, 0.5), epsilon=0.01),
            optimizers.Adamax(schedules.CosineDecay(0.01, 2, warmup_target=0.1, warmup_steps=2)),
            optimizers.Nadam(schedules.CosineDecayRestarts(0.1, 1, 3.0)),
            optimizers.Lion(schedules.PiecewiseConstantDecay([1], [0.1, 0.03])),
            optimizers.SGD(schedules.PolynomialDecay(0.1, 2, cycle=True), use_ema=True, ema_overwrite_frequency=2),
        ]
        weights = [mirrored.Variable(np.ones(3, "float32")) for _ in every]

        def step(x):
            for _ in range(5):
                for optimizer, weight in zip(every, weights, strict=True):
                    optimizer.apply([ops.sum(x, axis=0) + weight], [weight])
            return [weight.value for weight in weights]

        return step

    x = rng.normal(size=(7, 3)).astype("float32")
    assert_allclose(compiled(make(), x, backend=backend, count=3), make()(x), atol=1e-5)


def test_fit_ends_with_the_moving_averages(backend, batch):
    y, x = batch
    with replicas(backend, 3):
        model = mirrored.Sequential([mirrored.Input((3,)), layers.Dense(3)])
        model.compile(optimizers.SGD(0.5, use_ema=True, ema_momentum=0.75), "mse")
        seen = []
        watcher = mirrored.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.get_weights()[0]))
        model.fit(x, y, epochs=2, verbose=0, callbacks=[watcher])
    assert_allclose(model.get_weights()[0], 0.75 * seen[0] + 0.25 * seen[1], atol=1e-6)


def test_a_saved_model_goes_on_with_them_all(batch, tmp_path):
    y, x = batch
    model = mirrored.Sequential([mirrored.Input((3,)), layers.Dense(3, "softmax")])
    model.compile(
        optimizers.Nadam(schedules.CosineDecayRestarts(0.1, 2), use_ema=True),
        losses.CategoricalFocalCrossentropy([0.2, 0.3, 0.5]),
        metrics=["auc", "f1_score", metrics.OneHotMeanIoU(3), *(losses.get(name) for name in ("huber", "dice", "kld"))],
    )
    model.fit(x, y, verbose=0)
    model.save(tmp_path / "model.h5")
    models = model, mirrored.load_model(tmp_path / "model.h5")
    assert_equal(*([m.fit(x, y, epochs=2, verbose=0, shuffle=False).history, m.get_weights()] for m in models))


def test_built_in_kinds_can_be_subclassed_and_stored():
    class Doubled(losses.Huber):
        def call(self, y_true, y_pred):
            return 2 * super().call(y_true, y_pred)

    class Missed(metrics.Recall):
        def result(self):
            return 1 - super().result()

    class Floored(schedules.ExponentialDecay):
        def __call__(self, step):
            return ops.maximum(super().__call__(step), 0.25)

    def copy(item):
        return type(item).from_config(item.get_config())

    assert float(copy(Doubled(delta=0.5))([[0.0]], [[2.0]])) == 1.75
    assert float(copy(Missed(0.7))([1, 1, 1, 1], [0.9, 0.6, 0.6, 0.1])) == 0.75
    assert [float(copy(Floored(1.0, 1, 0.5))(step)) for step in (1, 5)] == [0.5, 0.25]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: metrics.Precision()([0, 1], np.ones((2, 3))), "sparse_categorical|one-hot"),
        (lambda: metrics.Recall()([[0], [1]], np.ones((2, 3))), "one-hot"),
        (lambda: metrics.Precision(1.5), "thresholds"),
        (lambda: metrics.Recall(class_id=3)(np.eye(3), np.eye(3)), "class_id"),
        (lambda: metrics.AUC(curve="DET"), "curve"),
        (lambda: metrics.MeanIoU(3)([0, 1, 2], np.eye(3)), "sparse_y_pred=False"),
        (lambda: metrics.F1Score("mean"), "average"),
        (lambda: schedules.CosineDecay(0.1, 0), "decay_steps"),
        (lambda: schedules.PiecewiseConstantDecay([5], [0.1]), "one more"),
    ],
)
def test_mistakes_are_explained(use, message):
    with pytest.raises(ValueError, match=message):
        use()
