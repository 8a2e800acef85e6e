"""What scripts that were written for TensorFlow and Keras still hold."""

import sys
from types import SimpleNamespace

import pytest

import mirrored
from tests.training.models import classifier, table, trained

keras = pytest.importorskip("keras")
X, Y = table()


def test_kerass_callbacks_work():
    class Tracker(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.seen = [self.params["epochs"], self.model.name]

        def on_batch_end(self, batch, logs=None):
            self.seen.append((batch, type(logs), sorted(logs)))

    tracker, model = Tracker(), classifier()
    stopping = keras.callbacks.EarlyStopping("loss", min_delta=9, mode="min")
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    trained(model, X, Y, batch_size=25, epochs=5, callbacks=[tracker, stopping, halving])
    assert tracker.seen == [5, model.name, *[(batch, dict, ["accuracy", "loss"]) for batch in (0, 1, 0, 1)]]
    assert model.history.history["learning_rate"] == pytest.approx([0.05, 0.025])
    assert mirrored.callbacks.CallbackList([stopping]).batch_hooks("train") == ([], [])
    with pytest.warns(UserWarning, match="NaN"):
        trained(model, X * float("nan"), Y, callbacks=[keras.callbacks.TerminateOnNaN()])


def test_what_cannot_work_says_what_to_write(tmp_path):
    with pytest.raises(TypeError, match=r"mirrored\.callbacks\.BackupAndRestore"):
        trained(classifier(), X, Y, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])
    with pytest.raises(ValueError, match=r"is Keras's.*mirrored\.layers"):
        mirrored.Sequential([keras.layers.Dense(2)])
    with pytest.raises(AttributeError, match=r"mirrored\.GradientTape"):
        _ = mirrored.Variable(1.0)._id  # the first thing that TensorFlow's tape reads


def test_tensorflows_scope_gets_a_warning(monkeypatch):
    model = classifier()
    monkeypatch.setitem(
        sys.modules, "tensorflow", SimpleNamespace(distribute=SimpleNamespace(has_strategy=lambda: True))
    )
    with pytest.warns(UserWarning, match="does nothing") as caught:
        model.fit(X, Y, verbose=0)
    assert caught[0].filename == __file__
