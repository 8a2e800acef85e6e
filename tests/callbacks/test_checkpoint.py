from types import SimpleNamespace

import pytest

import mirrored
from mirrored.callbacks import ModelCheckpoint
from tests.training.models import assert_same_weights, classifier, table, trained


def saves(checkpoint, *logs):
    paths = []
    checkpoint.set_model(SimpleNamespace(save=paths.append))
    for epoch, log in enumerate(logs):
        checkpoint.on_epoch_end(epoch, log)
    return paths


@pytest.mark.filterwarnings("ignore:The weights are loaded")
@pytest.mark.parametrize("suffix", [".keras", ".h5", ".weights.h5"])
def test_every_format(tmp_path, suffix):
    checkpoint = ModelCheckpoint(tmp_path / f"new/{{epoch:02d}}{suffix}", save_weights_only="weights" in suffix)
    model = trained(classifier(), *table(), epochs=2, callbacks=[checkpoint])
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == [f"01{suffix}", f"02{suffix}"]
    if checkpoint.save_weights_only:
        (loaded := classifier()).load_weights(tmp_path / f"new/02{suffix}")
    else:
        loaded = mirrored.load_model(tmp_path / f"new/02{suffix}")
    assert_same_weights(loaded, model)


def test_steps_are_counted_across_epochs(tmp_path):
    trained(classifier(), *table(), epochs=2, callbacks=[ModelCheckpoint(tmp_path / "{epoch}-{batch}.h5", save_freq=5)])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1-5.h5", "2-3.h5"]


@pytest.mark.parametrize(
    ("options", "epochs"), [({}, "235"), ({"mode": "max"}, "24"), ({"initial_value_threshold": 2}, "5")]
)
def test_only_the_best(options, epochs):
    logs = [{"val_loss": value} for value in (float("nan"), 3, 2, 4, 1, 1)]
    assert saves(ModelCheckpoint("{epoch}.h5", save_best_only=True, **options), *logs) == [f"{n}.h5" for n in epochs]


def test_a_model_without_a_score_does_not_replace_the_best():
    with pytest.warns(UserWarning, match="'val_loss' is not among"):
        assert saves(ModelCheckpoint("{epoch}.h5", save_best_only=True), {}, {"val_loss": 1}, {}) == ["1.h5", "2.h5"]


def test_logs_stay_text(tmp_path):
    logs = {"a.b[0]": 0.5, "note": "../{epoch}", "up": ".."}
    checkpoint = ModelCheckpoint(tmp_path / "{up}/{a.b[0]:.2f}{note}.h5")
    assert saves(checkpoint, logs) == [str(tmp_path / "_/0.50.._{epoch}.h5")]
    with pytest.raises(KeyError, match=r"epoch\.real"):
        saves(ModelCheckpoint("{epoch.real}.h5"), logs)


def test_bad_arguments():
    for path, weights_only in (("m.keras", True), ("m.weights.h5", False), ("m.ckpt", False)):
        with pytest.raises(ValueError, match="must end in"):
            ModelCheckpoint(path, save_weights_only=weights_only)
    with pytest.raises(ValueError, match="save_freq"):
        ModelCheckpoint("m.keras", save_freq=0)
