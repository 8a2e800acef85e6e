import gc
import itertools
import shutil
import signal
import weakref
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import mirrored
from mirrored import callbacks, layers, optimizers
from mirrored.callbacks import BackupAndRestore
from mirrored.saving.state import read_extra
from mirrored.training.loop.polling import ErrorPoller
from mirrored.training.recovery import backups, resuming
from tests.helpers import replicas
from tests.training.models import assert_same_weights, batches_of, classifier, regressor, table, trained
from tests.training.resumable import network, run

LATEST = "latest.weights.h5"


class CrashError(Exception):
    pass


class Crash(callbacks.Callback):
    """Fails before its step number `at`, and counts the steps until then."""

    def __init__(self, at=None):
        self.at, self.steps = at, 0

    def on_train_batch_begin(self, batch, logs=None):
        if self.steps == self.at:
            raise CrashError
        self.steps += 1


def forget_the_process():
    backups._finished.clear()
    resuming._under_way.clear()


def crash(function, *args, **kwargs):
    with pytest.raises(CrashError):
        function(*args, **kwargs)
    forget_the_process()


@pytest.mark.parametrize(
    ("every", "at", "left", "options"),
    [
        ("epoch", 13, 15, {}),
        (3, 13, 13, {}),
        (5, 12, 15, {}),  # between an epoch's last step and its validation
        (100, 12, 25, {}),
        (timedelta(microseconds=1), 8, 17, {"shuffle": False}),
        (4, 9, 7, {"steps_per_epoch": 3}),
        (4, 9, 12, {"initial_epoch": 1}),
    ],
)
def test_a_run_goes_on_bit_for_bit(tmp_path, every, at, left, options):
    backup, counter = BackupAndRestore(tmp_path / "backup", every), Crash()
    crash(run, tmp_path, backup, Crash(at), **options)
    model = network(seed=3 if every == 100 else 4)  # a backup needs no help from the seed
    resumed = run(tmp_path, backup, counter, model=model, **options), mirrored.seeds.next_seed()
    assert_equal(resumed, (run(tmp_path / "whole", **options), mirrored.seeds.next_seed()))
    assert counter.steps == left
    assert not (tmp_path / "backup").exists()


def test_another_device_count_agrees_to_rounding(tmp_path):
    def sgd():
        return network(optimizer=optimizers.SGD(0.05, 0.9))

    with replicas("cpu", 3):
        crash(run, tmp_path, BackupAndRestore(tmp_path, 7), Crash(8), model=sgd())
    resumed = run(tmp_path, BackupAndRestore(tmp_path, 7), model=sgd())
    for found, wanted in zip(resumed["state"], run(tmp_path / "whole", model=sgd())["state"], strict=True):
        assert_allclose(found, wanted, atol=1e-5)


class Unmeasured(mirrored.Sequential):
    """Its compiled metrics are built only by validation."""

    def train_step(self, data):
        with mirrored.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@pytest.mark.parametrize(("kind", "policy"), [(Unmeasured, "float32"), (mirrored.Sequential, "mixed_float16")])
def test_own_steps_and_loss_scales_resume(tmp_path, rng, kind, policy):
    mirrored.mixed_precision.set_global_policy(policy)
    x, y = rng.normal(size=(2, 37, 3))

    def weights(*callbacks):
        mirrored.utils.set_random_seed(0)
        model = kind([mirrored.Input((3,)), layers.Dense(3)])
        model.compile(optimizers.LossScaleOptimizer(optimizers.Adam(), 2.0**19, 3), "mse", metrics=["mae"])
        model.fit(x, y, 8, 4, 0, list(callbacks), validation_split=0.2)
        return model.get_weights(), [variable.numpy() for variable in model.optimizer.loss_scale_variables]

    crash(weights, BackupAndRestore(tmp_path, 3), Crash(10))
    assert_equal(weights(BackupAndRestore(tmp_path, 3)), weights())


def test_format_1_still_resumes(tmp_path):
    whole = run(tmp_path)
    shutil.copy(Path(__file__).parents[1] / "saving/files/backup_1.weights.h5", tmp_path / LATEST)
    resumed = run(tmp_path, BackupAndRestore(tmp_path), counter := Crash(), model=network(seed=4))
    assert counter.steps == 18
    assert_allclose(resumed["history"]["val_loss"], whole["history"]["val_loss"], rtol=1e-4)


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="no such signal")
@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_test_batch_begin", "on_epoch_end", "on_train_end"])
def test_a_signal_at_any_moment(tmp_path, hook):
    calls, sender = [], callbacks.LambdaCallback(**{hook: lambda *_: signal.raise_signal(signal.SIGUSR1)})
    previous = signal.signal(signal.SIGUSR1, own := lambda *_: calls.append((tmp_path / LATEST).exists()))
    try:
        with pytest.raises(SystemExit) as caught:
            run(tmp_path, BackupAndRestore(tmp_path, 25), sender)
    finally:
        assert signal.signal(signal.SIGUSR1, previous) is own
    assert (caught.value.code, calls) == (128 + signal.SIGUSR1, [True])
    resumed = run(tmp_path, BackupAndRestore(tmp_path, 25), counter := Crash())
    assert_equal(resumed, run(tmp_path / "whole"))
    assert counter.steps == {"on_train_batch_begin": 24, "on_train_end": 0}.get(hook, 20)


def test_what_does_not_fit_is_refused_and_kept(tmp_path):
    backup = BackupAndRestore(tmp_path, 3)
    crash(run, tmp_path, backup, Crash(7))
    before = (tmp_path / LATEST).read_bytes()
    for message, options in {
        "number of rows is 37": {"rows": 49},
        "`batch_size` is 8": {"batch_size": 9},
        "`initial_epoch`": {"initial_epoch": 3},
        "shapes": {"model": network(width=9)},
        r"Dense\(relu\) where": {"model": network(activation="tanh")},
        "kind of optimizer": {"model": network(optimizer="sgd")},
    }.items():
        with pytest.raises(ValueError, match=f"left as it is.*{message}"):
            run(tmp_path, backup, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backups, "FORMAT_VERSION", 0)
        with pytest.raises(ValueError, match="backup format 1"):
            run(tmp_path, backup)
    assert (tmp_path / LATEST).read_bytes() == before


def test_a_damaged_backup_gives_way_to_the_one_before(tmp_path):
    backup = BackupAndRestore(tmp_path, double_checkpoint=True)
    crash(run, tmp_path, backup, Crash(12))
    (tmp_path / LATEST).write_bytes((tmp_path / LATEST).read_bytes()[:5000])
    with pytest.warns(UserWarning, match="backup before it"):
        resumed = run(tmp_path, backup, counter := Crash())
    assert_equal((resumed, counter.steps), (run(tmp_path / "whole"), 20))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.weights.h5", "log.csv", "whole"]


class Reshuffled(mirrored.utils.PyDataset):
    def __init__(self):
        self.items, self.rng = batches_of(*table()), np.random.default_rng(0)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]

    def on_epoch_end(self):
        self.rng.shuffle(self.items)


class Unsized:
    def __iter__(self):
        return iter(batches_of(*table()))


@pytest.mark.parametrize("every", [7, 9])
@pytest.mark.parametrize(
    ("source", "steps"),
    [(Reshuffled, None), (Reshuffled, 4), (Unsized, None), (Unsized, 4), (lambda: itertools.cycle(Unsized()), 4)],
)
def test_ready_made_batches_catch_up(tmp_path, source, steps, every):
    def fit(*own):
        options = {"validation_data": source(), "validation_steps": 2, "steps_per_epoch": steps}
        model = trained(classifier(), source(), epochs=3, callbacks=own, **options)
        return model.get_weights(), model.history.history

    crash(fit, BackupAndRestore(tmp_path, every), Crash(10))
    assert_equal(fit(BackupAndRestore(tmp_path, every), Crash(21 - every)), fit())


def test_a_generator_that_is_under_way_skips_nothing(tmp_path):
    model, source = classifier(), itertools.cycle(Unsized())
    options = {"epochs": 3, "steps_per_epoch": 4}
    stop = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: 1 / (1 - epoch))
    with pytest.raises(ZeroDivisionError):
        trained(model, source, callbacks=[BackupAndRestore(tmp_path), stop], **options)
    trained(model, source, callbacks=[BackupAndRestore(tmp_path)], **options)
    assert_same_weights(model, trained(classifier(), itertools.cycle(Unsized()), **options))


@pytest.mark.filterwarnings("ignore:.*later call to `fit`")
@pytest.mark.parametrize(("delete", "left"), [(True, 14 + 7), (False, 7)])
def test_a_script_with_two_fits(tmp_path, delete, left):
    def script(folder, counter, backed_up=True):
        model, histories = classifier(), []
        for stage in range(2):
            own = [callbacks.ModelCheckpoint(folder / "{epoch}.keras"), callbacks.CSVLogger(folder / "log", ",", stage)]
            own += [counter, [BackupAndRestore(folder, delete_checkpoint=delete)] * backed_up]
            histories.append(trained(model, *table(), epochs=2, callbacks=own).history.history)
        first = mirrored.load_model(folder / "1.keras")
        return model.get_weights(), histories, first.get_weights(), (folder / "log").read_text()

    crash(script, tmp_path, Crash(24))
    (tmp_path / "whole").mkdir()
    assert_equal(script(tmp_path, counter := Crash()), script(tmp_path / "whole", Crash(), backed_up=False))
    assert counter.steps == left


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    def fit(counter):
        own = [BackupAndRestore(tmp_path, 100, delete_checkpoint=False), callbacks.EarlyStopping("loss", 9), counter]
        return trained(classifier(), *table(), epochs=9, callbacks=own)

    first = fit(Crash())
    forget_the_process()
    assert_same_weights(again := fit(Crash(0)), first)
    assert again.history.epoch == [0, 1]


@pytest.mark.filterwarnings("ignore:The loss or its gradient")
@pytest.mark.parametrize("lenient", [False, True])
def test_no_backup_is_from_after_a_fault(tmp_path, lenient):
    x, y = table()
    x[25] = np.nan
    own = [BackupAndRestore(tmp_path, 2, delete_checkpoint=False), [callbacks.TerminateOnNaN(True)] * lenient]
    with pytest.raises(RuntimeError if lenient else ValueError, match=r"(?i)nan"):
        trained(regressor(), x, y, shuffle=False, callbacks=own)
    assert read_extra(tmp_path / LATEST)["steps"] == 2


def test_the_host_waits_only_to_back_up(tmp_path, monkeypatch):
    looks, look = [], ErrorPoller.poll
    monkeypatch.setattr(ErrorPoller, "poll", lambda watch: looks.append(1) or look(watch))
    monkeypatch.setattr(ErrorPoller, "hurry", lambda watch, now: None)
    own = [BackupAndRestore(tmp_path, 5), callbacks.ModelCheckpoint(tmp_path / "m.keras", save_freq=100)]
    trained(classifier(), *table(), callbacks=own)
    assert len(looks) == 2  # and for the epoch's logs


def test_bad_arguments(tmp_path):
    for every in (0, 1.5, True, "batch", timedelta()):
        with pytest.raises(ValueError, match="save_freq"):
            BackupAndRestore(tmp_path, every)
    with pytest.raises(ValueError, match="backup_dir"):
        BackupAndRestore("")
    with pytest.raises(ValueError, match="one BackupAndRestore"):
        trained(classifier(), *table(), callbacks=[BackupAndRestore(tmp_path)] * 2)


def functional():
    inputs = mirrored.Input((4,))
    model = mirrored.Model(inputs, layers.Dense(1)(inputs))
    model.compile("adam", "mse", metrics=["mae"])
    return model


@pytest.mark.parametrize("make", [classifier, network, functional])
def test_deleting_a_model_frees_its_workspace_and_optimizer_at_once(tmp_path, make):
    model, own = make(), [callbacks.EarlyStopping(), BackupAndRestore(tmp_path)]
    gc.disable()
    try:
        history = model.fit(*table(), epochs=2, validation_split=0.2, callbacks=own)
        assert history.model is own[0].model is model
        held = [
            model,
            model._programs.workspace,
            *(v.storage._value for v in model.optimizer.variables),
        ]
        held = [weakref.ref(item) for item in held]
        del model
        assert [item() for item in held] == [None] * len(held)
    finally:
        gc.enable()
