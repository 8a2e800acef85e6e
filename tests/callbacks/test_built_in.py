import csv
import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import mirrored
from mirrored import callbacks, layers, metrics, optimizers
from mirrored.training.loop import batches as loop
from tests.helpers import replicas

X = np.random.default_rng(0).normal(size=(12, 3)).astype("float32")
Y = (X[:, :2] > 0).astype("float32")
SCORES = [5.0, 4.0, 4.5, 4.2, 3.0, 3.5, 3.6, 3.7, 3.8, 1.0]


def build(optimizer=None, **options):
    mirrored.utils.set_random_seed(0)
    model = mirrored.Sequential([mirrored.Input((3,)), layers.Dense(2, "sigmoid")])
    model.compile(optimizer or optimizers.SGD(0.5), "mse", **options)
    return model


def fit(model, hooks, epochs=3, x=X, **options):
    return model.fit(x, Y, 4, epochs, 0, hooks, shuffle=False, **options)


def logging(**series):
    return callbacks.LambdaCallback(on_epoch_end=lambda i, logs: logs.update({k: v[i] for k, v in series.items()}))


def rows(path):
    return list(csv.reader(path.read_text().splitlines()))


def test_early_stopping_goes_back_to_the_best_weights(backend):
    stopping = callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    with replicas(backend, 3):
        model, best = build(), build()
        assert fit(model, [logging(val_loss=SCORES), stopping], 10).epoch == [0, 1, 2, 3]
        fit(best, [], 2)
    assert_equal(model.get_weights(), best.get_weights())


def test_a_new_rate_reaches_the_compiled_step(backend):
    seen = []
    watcher = callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.get_weights()[0]))
    with replicas(backend, 3):
        model = build()
        history = fit(model, [callbacks.LearningRateScheduler(lambda epoch: [0.5, 0, 0.25][epoch]), watcher])
    assert history.history["learning_rate"] == [0.5, 0, 0.25]
    assert_array_equal(seen[0], seen[1])
    assert not np.allclose(seen[1], seen[2])


@pytest.mark.parametrize(
    ("metric", "name", "higher"),
    [("accuracy", "accuracy", True), ("mae", "mae", False), (metrics.Recall(name="found"), "found", True)],
)
def test_the_metric_says_which_way_is_better(metric, name, higher):
    stopping = callbacks.EarlyStopping(f"val_{name}", patience=9)
    fit(build(metrics=[metric]), [logging(**{f"val_{name}": SCORES}), stopping])
    assert stopping.best == (5 if higher else 4)


def test_a_monitor_that_cannot_be_used_is_explained():
    model = build(metrics=[metrics.F1Score()])
    with pytest.raises(ValueError, match="mode="):
        fit(model, [logging(score=SCORES), callbacks.EarlyStopping("score")])
    with pytest.raises(ValueError, match="average"):
        fit(model, [callbacks.EarlyStopping("f1_score")])
    with pytest.warns(UserWarning, match="'val_loss', but the logs are"):
        assert fit(model, [callbacks.ReduceLROnPlateau()]).epoch == [0, 1, 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: callbacks.EarlyStopping(mode="lowest"), "mode"),
        (lambda: callbacks.ReduceLROnPlateau(factor=1), "factor"),
        (lambda: callbacks.LambdaCallback(on_epoch_ended=print), "on_epoch_ended"),
        (lambda: callbacks.CSVLogger("log.csv", separator=""), "separator"),
        (lambda: callbacks.TensorBoard(profile_batch=2), "profile_batch"),
        (lambda: callbacks.TensorBoard(update_freq="step"), "update_freq"),
        (lambda: fit(build(), [callbacks.LearningRateScheduler(lambda epoch: None)]), "must return a number"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_nan_ends_training_in_its_epoch():
    x = X.copy()
    x[5] = np.nan
    assert fit(build(), [callbacks.TerminateOnNaN()], x=x).epoch == [0]
    with pytest.raises(RuntimeError, match="nan"):
        fit(build(), [callbacks.TerminateOnNaN(raise_error=True)], x=x)


def test_hooks_fire_once_and_only_readers_wait(monkeypatch, tmp_path):
    reads, batches, read_logs = [], [], loop.read_logs
    monkeypatch.setattr(loop, "read_logs", lambda *args: reads.append(1) or read_logs(*args))
    hooks = [
        callbacks.EarlyStopping("loss"),
        callbacks.ReduceLROnPlateau("loss"),
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.TerminateOnNaN(),
        callbacks.LambdaCallback(on_batch_end=lambda batch, logs: batches.append(batch)),
    ]
    with replicas("cpu", 3):
        fit(build(), hooks, 1, steps_per_epoch=60)
    assert batches == list(range(60))
    assert len(reads) == 3


def test_csv_rows_are_replaced_or_appended_and_names_stay_text(tmp_path):
    path, model, odd = tmp_path / "log.csv", build(), logging(**{"=1+1": [-1] * 3, 'a,"b"': ["@x"] * 3})
    for append in False, False, True:
        fit(model, [odd, callbacks.CSVLogger(path, append=append)], 2)
    header, *body = rows(path)
    assert header[:4] == ["epoch", "'=1+1", 'a,"b"', "loss"]
    assert [row[:3] for row in body] == [[epoch, "-1", "'@x"] for epoch in "0101"]


def stored(state):
    """As it would come back from a file."""
    arrays = {k: [a.copy() for a in v] for k, v in state.items() if v and isinstance(v, list) and hasattr(v[0], "copy")}
    return json.loads(json.dumps({k: v for k, v in state.items() if k not in arrays})) | arrays


@pytest.mark.parametrize("saved_after", [0, 2, 3, 6])
def test_callbacks_go_on_exactly_from_their_state(tmp_path, saved_after):
    def make():
        return build(metrics=[metrics.F1Score()]), [
            logging(val_loss=SCORES),
            callbacks.EarlyStopping(patience=4, restore_best_weights=True),
            callbacks.ReduceLROnPlateau(factor=0.5, patience=1, cooldown=2),
            callbacks.CSVLogger(tmp_path / "log.csv"),
            callbacks.History(),
        ]

    def save(epoch, logs):
        if epoch == saved_after:
            saved.extend([model.get_weights(), float(model.optimizer.learning_rate)])
            saved.append([stored(hook._get_state()) for hook in hooks])

    def restore(logs):
        weights, resumed.optimizer.learning_rate, states = saved
        resumed.set_weights(weights)
        for hook, state in zip(new_hooks, states, strict=True):
            hook._set_state(state)

    saved, (model, hooks), (resumed, new_hooks) = [], make(), make()
    fit(model, [*hooks, callbacks.LambdaCallback(on_epoch_end=save)], 10)
    table = rows(tmp_path / "log.csv")
    fit(resumed, [*new_hooks, callbacks.LambdaCallback(on_train_begin=restore)], 10, initial_epoch=saved_after + 1)
    assert rows(tmp_path / "log.csv") == table
    assert new_hooks[-1].epoch == list(range(9))
    assert_equal(new_hooks[-1].history, hooks[-1].history)
    assert_equal(resumed.get_weights(), model.get_weights())


def test_tensorboard_reads_what_we_write(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    board = callbacks.TensorBoard(tmp_path, histogram_freq=2, update_freq=4, write_steps_per_second=True)
    model = build(metrics=[metrics.F1Score()])
    history = fit(model, [board], validation_data=(X, Y)).history
    train, validation = (reader.EventAccumulator(str(tmp_path / run)).Reload() for run in ("train", "validation"))
    assert_allclose([event.value for event in train.Scalars("epoch_loss")], history["loss"])
    assert_allclose([event.value for event in validation.Scalars("epoch_loss")], history["val_loss"])
    assert train.Scalars("epoch_f1_score/1")[-1].value == history["f1_score"][-1][1]
    assert train.Scalars("epoch_steps_per_second")[0].value > 0
    assert [event.step for event in train.Scalars("batch_loss")] == [4, 8]
    assert [event.step for event in validation.Scalars("evaluation_loss_vs_iterations")] == [3, 6, 9]
    kernel = model.weights[0]
    histogram = train.Histograms(f"{kernel.path}/histogram")[-1].histogram_value
    assert (histogram.max, sum(histogram.bucket)) == (kernel.numpy().max(), 6)


def test_tensorboard_keeps_weights_of_one_name_apart(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    parts = [mirrored.Sequential([layers.Dense(units, use_bias=False, name="d")]) for units in (4, 2)]
    model = mirrored.Sequential([mirrored.Input((3,)), *parts])
    model.compile("sgd", "mse")
    fit(model, [callbacks.TensorBoard(tmp_path, histogram_freq=1)], 1)
    events = reader.EventAccumulator(str(tmp_path / "train")).Reload()
    assert [events.Histograms(tag)[0].histogram_value.num for tag in events.Tags()["histograms"]] == [12, 8]


def test_plot_puts_validation_at_its_epochs(tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    history = fit(build(), [logging(**{r"$\odd$": SCORES})], 4, validation_data=(X, Y), validation_freq=2)
    loss, odd = history.plot(tmp_path / "curves.png").axes
    assert_array_equal(loss.lines[1].get_xydata().T, [[2, 4], history.history["val_loss"]])
    assert odd.get_title() == r"$\odd$"
    with pytest.raises(ValueError, match="among"):
        history.plot(metrics=["accuracy"])


@pytest.mark.parametrize(
    ("module", "use"),
    [("tensorboard.summary.writer.event_file_writer", callbacks.TensorBoard), ("matplotlib", callbacks.History().plot)],
)
def test_a_missing_package_is_named(monkeypatch, module, use):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {module.partition('.')[0]}"):
        use()
