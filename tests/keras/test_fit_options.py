"""`fit` with weights, optimizer options and callbacks gives the logs and weights of real Keras."""

import csv
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mirrored
from tests.helpers import replicas

keras = pytest.importorskip("keras")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(20, 4)).astype("float32"), RNG.integers(3, size=20)
START = [RNG.normal(size=shape).astype("float32") for shape in ((4, 5), (5,), (5, 3), (3,))]
SCORES = [5.0, 4.0, 4.5, 3.95, 4.2, 3.0, 3.5, 3.6, 3.7, 3.8, 3.9, 1.0]


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ({"clipnorm": 0.3, "weight_decay": 0.1}, {"sample_weight": RNG.random(20, "float32")}),
        ({"global_clipnorm": 0.3, "gradient_accumulation_steps": 3}, {"class_weight": {0: 3.0, 1: 0.5, 2: 1.0}}),
        ({"clipvalue": 0.1, "use_ema": True, "ema_momentum": 0.7}, {}),
    ],
)
def test_weights_and_optimizer_options(optimizer, options):
    def train(k):
        model = k.Sequential([k.Input((4,)), k.layers.Dense(5, "tanh"), k.layers.Dense(3, "softmax")])
        model.set_weights(START)
        model.compile(k.optimizers.SGD(0.2, 0.5, **optimizer), "crossentropy", weighted_metrics=["accuracy"])
        return model.fit(X, Y, 5, epochs=2, verbose=0, shuffle=False, **options).history, model.get_weights()

    expected_logs, expected_weights = train(keras)
    for count in 1, 3:
        with replicas("cpu", count):
            logs, weights = train(mirrored)
        assert logs == {name: pytest.approx(values, abs=1e-5) for name, values in expected_logs.items()}
        for ours, theirs in zip(weights, expected_weights, strict=True):
            assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.filterwarnings("error:.*(Skipping|afresh|not the state)")
@pytest.mark.parametrize(("writer", "reader"), [(mirrored, keras), (keras, mirrored)], ids=["to", "from"])
@pytest.mark.parametrize("scaled", [False, True])
def test_training_crosses_over(scaled, writer, reader, tmp_path, rng):
    x, y = rng.normal(size=(6, 4, 3)).astype("float32"), rng.normal(size=(6, 4, 2)).astype("float32")
    saved = writer.Sequential([writer.Input((4, 3)), writer.layers.Dense(4, "relu"), writer.layers.Dense(2)])
    optimizer = writer.optimizers.Adam(writer.optimizers.schedules.CosineDecay(0.1, 5))
    optimizer = writer.optimizers.LossScaleOptimizer(optimizer, dynamic_growth_steps=2) if scaled else optimizer
    saved.compile(optimizer, writer.losses.Huber(0.5), metrics=["mae", writer.metrics.MeanSquaredError()])
    saved.fit(x, y, epochs=3, verbose=0)
    saved.save(path := str(tmp_path / "m.keras"))
    loaded = reader.models.load_model(path)
    logs = [model.fit(x, y, verbose=0).history for model in (loaded, saved)]
    assert logs[0].keys() == logs[1].keys()
    for got, expected in zip(loaded.get_weights(), saved.get_weights(), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
    if scaled:
        ours, theirs = (saved, loaded) if writer is mirrored else (loaded, saved)
        assert float(ours.optimizer.loss_scale_variables[1]) == float(theirs.optimizer.dynamic_scale.numpy()) == 2**17


def drive(k, callback):
    """Runs made-up epochs. Gives their logs, and the "weights" at the end: the number of an epoch."""
    model = SimpleNamespace(optimizer=k.optimizers.SGD(0.5), stop_training=False, epoch=None)
    model.get_weights, model.set_weights = lambda: [model.epoch], lambda weights: setattr(model, "epoch", weights[0])
    callback.set_model(model)
    callback.on_train_begin()
    record = []
    for model.epoch, score in enumerate(SCORES):
        callback.on_epoch_begin(model.epoch)
        record.append({"loss": -score, "val_loss": score})
        callback.on_epoch_end(model.epoch, record[-1])
        if model.stop_training:
            break
    callback.on_train_end()
    return record, model.epoch


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("EarlyStopping", {}),
        ("EarlyStopping", {"patience": 3, "restore_best_weights": True}),
        ("EarlyStopping", {"patience": 3, "min_delta": 0.1, "restore_best_weights": True}),
        ("EarlyStopping", {"patience": 3, "baseline": 3.5}),
        ("EarlyStopping", {"patience": 2, "monitor": "loss", "mode": "max", "start_from_epoch": 4}),
        ("ReduceLROnPlateau", {"patience": 2, "min_delta": 0.1}),
        ("ReduceLROnPlateau", {"patience": 1, "factor": 0.5, "cooldown": 3, "min_lr": 0.1}),
        ("ReduceLROnPlateau", {"patience": 0, "factor": 0.5, "cooldown": 1}),
        ("LearningRateScheduler", {"schedule": lambda epoch, rate: rate * 0.9}),
        ("LearningRateScheduler", {"schedule": lambda epoch: 1 / (1 + epoch)}),
    ],
)
def test_callbacks(name, options):
    ours, theirs = (drive(k, getattr(k.callbacks, name)(**options)) for k in (mirrored, keras))
    assert ours == theirs


def test_csv_logger(tmp_path):
    def table(k):
        logger = k.callbacks.CSVLogger(tmp_path / k.__name__, separator=";")
        logger.on_train_begin()
        for epoch, extra in enumerate([{}, {"val_loss": 0.25}]):
            logger.on_epoch_end(epoch, {"loss": 0.1, "f1": np.array([0.3, 1], "float32"), **extra})
        logger.on_train_end()
        return list(csv.reader((tmp_path / k.__name__).read_text().splitlines(), delimiter=";"))

    assert table(mirrored) == table(keras)


@pytest.mark.parametrize("module", ["losses", "metrics", "optimizers"])
def test_what_we_leave_out_names_an_alternative(module):
    ours = getattr(mirrored, module)
    for name in dir(getattr(keras, module)):
        if not name.startswith("_") and not hasattr(ours, name):
            with pytest.raises(AttributeError, match=r"is not supported\. \w"):
                getattr(ours, name)
