"""The guides to other libraries run as scripts against those libraries, and do what they say.

Each has a process of its own, since a process can have only one Keras back end.
"""

import os
import re
import socket
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import mirrored
from tests.manual.pages import ROOT, blocks_of

pytestmark = pytest.mark.usefixtures("scratch")

PORTING = ROOT / "docs/porting.md"
TF_CALLS = re.findall(r"^\| `(tf\.[^`]+)` \| `(ops\.[^`]+)` \|$", PORTING.read_text(encoding="utf-8"), re.M)


def require(*libraries):
    """Skip the test unless these are installed. They are slow to import, so they are only looked for."""
    if missing := [name for name in libraries if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


def code_of(page, mark=None):
    return [block.source for block in blocks_of(ROOT / "docs" / page) if block.mark == mark]


def run(*parts, backend="cpu", launcher=()):
    Path("guide.py").write_text("\n".join(map(textwrap.dedent, parts)), encoding="utf-8")
    environment = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment.pop("KERAS_BACKEND")  # the tests' own choice, which a reader has not made
    if backend == "cpu":
        environment |= {"MIRRORED_DEVICES": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, *launcher, "guide.py"], env=environment, check=True)


@pytest.mark.pretrained
def test_fine_tuning(backend):
    load, train_head, *rest = code_of("fine-tuning.md")
    remember = "pretrained = backbone.get_weights()"
    check_frozen = """
    assert all(map(np.array_equal, pretrained, backbone.get_weights()))
    head_only = model.evaluate(*test)[1]
    """
    check = """
    import os

    loaded = keras.saving.load_model("digits.keras", compile=False)
    assert np.mean(loaded.predict(test[0]).argmax(axis=1) == test[1]) > max(head_only, 0.7)
    assert len(loaded.trainable_weights) > len(model.trainable_weights)  # as the guide warns
    for weight, before in zip(backbone.weights, pretrained):
        assert np.array_equal(weight.numpy(), before) != weight.trainable, weight.path
    assert "Paris" in answer
    assert os.path.getsize("capitals.lora.h5") < 0.01 * 4 * writer.count_params()
    """
    run(load, remember, train_head, check_frozen, *rest, check, backend=backend)


def test_optuna(backend):
    require("optuna", "sklearn")
    sweep, pruning = code_of("optuna.md")
    check_sweep = """
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * 6
    assert study.best_value > 0.7
    assert abs(train(**study.best_params) - study.best_value) < 0.02
    """
    check_pruning = """
    assert len({trial.params["rate"] for trial in study.trials}) == 6
    assert all(trial.intermediate_values for trial in study.trials)
    strict = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=2.0))
    strict.optimize(objective, n_trials=1)
    strict.optimize(lambda trial: train(1e30, 16), n_trials=1, catch=ValueError)
    assert [(trial.state.name, trial.last_step) for trial in strict.trials] == [("PRUNED", 0), ("FAIL", None)]
    """
    run(sweep, check_sweep, pruning, check_pruning, backend=backend)


def test_scikit_learn(backend):
    require("keras", "sklearn")
    check = """
    import joblib

    assert min(search.best_score_, np.mean(scores), np.mean(keras_scores)) > 0.85
    joblib.dump(search, "search.joblib")
    np.testing.assert_allclose(joblib.load("search.joblib").predict_proba(x), search.predict_proba(x), atol=1e-3)
    """
    run(*code_of("scikit-learn.md"), check, backend=backend)


def test_tracking(backend):
    require("keras", "mlflow", "tensorboard", "tensorboardX")
    check = """
    import keras
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    mlflow.flush_async_logging()
    client, runs = mlflow.MlflowClient(), mlflow.search_runs(output_format="list", order_by=["start_time"])
    for run, artifact in zip(runs, ["model.keras", "model_summary.txt"], strict=True):
        losses = sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, "val_loss"))
        assert len(losses) == 3 and losses[2][1] < losses[0][1]
        assert [file.path for file in client.list_artifacts(run.info.run_id)] == [artifact]

    theirs = keras.Sequential([keras.layers.Dense(1)])
    theirs.compile("sgd", "mse")
    theirs.fit(x, y, epochs=3, callbacks=[keras.callbacks.TensorBoard("logs/keras")])
    for folder in ("logs/baseline/train", "logs/baseline/validation", "logs/keras/train"):
        assert [event.step for event in EventAccumulator(folder).Reload().Scalars("epoch_loss")] == [0, 1, 2]
    """
    run(*code_of("tracking.md"), check, backend=backend)
    header, *rows = Path("run.csv").read_text().splitlines()
    assert (header, len(rows)) == ("epoch,accuracy,loss,val_accuracy,val_loss", 3)


def assert_trained_as_by_hand():
    """Every program in the porting guide is four steps of SGD on one linear regression."""
    x = np.random.default_rng(0).normal(size=(256, 8))
    weights = np.zeros(9)
    for batch in np.split(x, 4):
        inputs = np.c_[batch, np.ones(64)]
        weights -= 0.1 * 2 * inputs.T @ (inputs @ weights - batch.sum(axis=1)) / 64
    np.testing.assert_allclose(np.load("weights.npy"), weights, atol=1e-5)


SAVE_WEIGHTS = "np.save('weights.npy', np.append(*model.get_weights()))"


def test_the_ported_loop(backend):
    run("import mirrored; mirrored.config.set_tf32(False)", *code_of("porting.md"), SAVE_WEIGHTS, backend=backend)
    assert_trained_as_by_hand()


def test_tensorflows_loop_and_its_dataset_in_our_fit():
    require("tensorflow")
    fit = """
    import mirrored as keras

    with keras.MirroredStrategy().scope():
        ours = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1, kernel_initializer="zeros")])
        ours.compile(keras.optimizers.SGD(0.1), "mse")
    ours.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(64))
    np.testing.assert_allclose(ours.get_weights()[0], model.get_weights()[0], atol=1e-5)
    """
    run(*code_of("porting.md", "by itself, with tensorflow"), SAVE_WEIGHTS, fit)
    assert_trained_as_by_hand()


def test_pytorchs_loop_and_its_port():
    require("torch")
    ddp, port, weights = code_of("porting.md", "by itself, with torch")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"--master-addr=127.0.0.1 --master-port={unused.getsockname()[1]}"
    save = "if os.environ['RANK'] == '0': np.save('weights.npy', np.append(linear.weight.data, linear.bias.data))"
    run(ddp, save, launcher=f"-m torch.distributed.run --nproc-per-node=2 {address}".split())
    assert_trained_as_by_hand()
    Path("weights.npy").unlink()
    run(port, SAVE_WEIGHTS, weights)
    assert_trained_as_by_hand()


@pytest.fixture
def operands(rng):
    a, b = rng.normal(size=(2, 3, 4)).astype("float32")
    return {"a": a, "b": b, "i": np.array([2, 0, 2], "int32")}


def evaluate(call, operands):
    """A call from the table, compiled, as a list of arrays."""
    function = mirrored.function(lambda tensors: eval(call, {"ops": mirrored.ops, **tensors}))
    return [np.asarray(result) for result in mirrored.tree.flatten(function(operands))]


def test_the_tables_name_what_exists(operands):
    text = PORTING.read_text(encoding="utf-8")
    assert len(TF_CALLS) == text.count("| `ops.") > 0
    for _, ours in TF_CALLS:
        assert all(np.isfinite(result).all() for result in evaluate(ours, operands)), ours
    for name in re.findall(r"`((?:mirrored|ops|layers)\.[\w.]+)", text):
        assert eval(name, {"mirrored": mirrored, "ops": mirrored.ops, "layers": mirrored.layers})


def test_the_table_of_calls_gives_tensorflows_results(operands):
    tf = pytest.importorskip("tensorflow")
    for theirs, ours in TF_CALLS:
        expected = tf.nest.flatten(eval(theirs, {"tf": tf, **tf.nest.map_structure(tf.constant, operands)}))
        for result, wanted in zip(evaluate(ours, operands), expected, strict=True):
            assert result.shape == tuple(wanted.shape), ours
            np.testing.assert_allclose(result, wanted, atol=1e-5, err_msg=ours)
