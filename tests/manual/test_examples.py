"""Each example runs as a script, on each back end, and learns something."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import mirrored
from tests.cluster import jobs

datasets = pytest.importorskip("sklearn.datasets")

EXAMPLES = Path(__file__).parents[2] / "examples"
NOTEBOOK = EXAMPLES / "one_answer.ipynb"


@pytest.fixture
def run(scratch, backend, capsys, monkeypatch):
    """Runs a script, and returns what it printed and its globals."""
    if backend == "cpu":
        monkeypatch.setenv("MIRRORED_DEVICES", "cpu")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        names = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out, names

    return run


def figure(label, output):
    return float(re.search(rf"{label}:? ([\d.e-]+)", output)[1])


def test_the_quickstart_reads_digits(run):
    output, _ = run("quickstart.py")
    assert figure("Held-out accuracy", output) >= 97


def test_the_fashion_network_learns_pictures_of_its_size(run, backend, monkeypatch):
    """Enlarged digits stand in for the clothes, which would have to be downloaded."""
    digits = datasets.load_digits(n_class=2)
    x = np.pad(np.kron(digits.images * 15, np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)]).astype("uint8")
    data = (x[:8], digits.target[:8]), (x[8:108], digits.target[8:108])
    monkeypatch.setattr(mirrored.datasets.fashion_mnist, "load_data", lambda path: data)
    policy = "mixed_float16" if backend == "gpu" else "float32"
    output, _ = run("fashion_mnist.py", "--epochs", "60", "--replicas", "2", "--policy", policy)
    assert figure("Test accuracy", output) > 90


def test_the_sweep_finds_a_good_rate(run):
    output, _ = run("learning_rate_sweep.py")
    assert figure("validation accuracy of", output) > 85
    assert "4 jobs in" in output


def test_a_plain_job_gives_one_answer_in_a_scope_and_in_a_worker(run):
    output, _ = run("cupy_on_each_device.py")
    found = re.findall(r"([\d.]+) in this process, ([\d.]+) in a worker", output)
    assert found
    assert all(here == there and abs(float(here) - 256) < 2 for here, there in found)


def test_the_text_model_looks_back_but_not_ahead(run, monkeypatch):
    from pydoc_data import topics

    monkeypatch.setattr(topics, "topics", {"start": " ".join(topics.topics.values())[:200_000]})
    output, names = run("text_attention.py", "--epochs", "1", "--blocks", "1")
    x, y, model = names["x"], names["y"], names["model"]
    pairs = np.zeros((len(names["alphabet"]),) * 2)
    np.add.at(pairs, (x, y), 1)
    best_from_one_character = 100 * pairs.max(axis=1).sum() / pairs.sum()
    assert figure("Held-out accuracy", output) > best_from_one_character + 3

    other_ending = np.concatenate([x[:1, :16], x[1:2, 16:]], axis=1)
    np.testing.assert_array_equal(*(model.predict_on_batch(row)[:, :16] for row in (x[:1], other_ending)))


def test_generating_with_a_cache_follows_the_model(run):
    output, names = run("generation.py", "--epochs", "1", "--characters", "20000")
    assert output.splitlines()[-2].startswith("The name ")
    tokens = np.asarray(names["generate"](names["prompts"], 1e-6))
    likeliest = names["model"].predict_on_batch(tokens).argmax(-1)
    np.testing.assert_array_equal(tokens[:, 9:20], likeliest[:, 8:19])


def test_raw_sentences_are_told_apart(run):
    output, names = run("raw_text.py")
    assert figure("Held-out accuracy", output) > max(85, 100 * names["y"].mean() + 10)


def test_the_u_net_finds_the_balls(run):
    output, _ = run("unet_3d.py", "--size", "8", "--filters", "4", "--epochs", "3")
    assert figure("over union", output) > 45


def test_the_served_model_reads_digits(run):
    pytest.importorskip("onnxruntime")
    output, _ = run("serving.py")
    assert figure("Served accuracy", output) > 85
    assert figure("from the model", output) < 1e-5


def save_from_keras(path):
    """A classifier of the digits 0 to 4, in colour and at another size."""
    keras = pytest.importorskip("keras")
    digits = datasets.load_digits(n_class=5)
    x = np.kron(digits.images[:896, ..., None] / 16, np.ones((2, 2, 3)))
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Conv2D(16, 4, strides=2, activation="relu"), keras.layers.Flatten()]
    stack += [keras.layers.Dense(32, "relu"), keras.layers.Dense(5, "softmax")]
    model = keras.Sequential([keras.Input(x.shape[1:]), *stack])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, digits.target[:896], epochs=3, verbose=0)
    model.save(path)


def test_fine_tuning_improves_on_what_keras_learnt(run):
    save_from_keras("five_digits.keras")
    output, names = run("fine_tune_keras_model.py", "five_digits.keras")
    assert 70 < figure("Frozen accuracy", output) < figure("Fine-tuned accuracy", output)
    assert mirrored.load_model("fine_tuned.keras").evaluate(names["x_test"], names["y_test"], verbose=0)[1] > 0.92


def test_the_custom_layer_and_loss_find_quantiles(run):
    output, names = run("custom_layer_and_loss.py")
    assert 70 < figure("80% range", output) < 90
    assert figure("median explains", output) > 30
    assert ((names["low"] < names["median"]) & (names["median"] < names["high"])).all()


def cluster_worker():
    return runpy.run_path(str(EXAMPLES / "cluster_job.py"))["model"].get_weights()


def test_the_cluster_job_trains_one_model_on_two_workers(backend, tmp_path):
    job = jobs.launch(2, cluster_worker, folder=tmp_path, backend=backend)
    assert job.status == 0
    assert job.output.count("Held-out") == 1
    assert figure("Held-out accuracy on 2 workers", job.output) > 95
    weights = mirrored.load_model(tmp_path / "digits.keras").get_weights()
    for saved, first, second in zip(weights, *job.results, strict=True):
        np.testing.assert_array_equal(first, saved)
        np.testing.assert_array_equal(second, saved)


def assert_one_answer(output):
    assert figure("between the weights", output) < 1e-5
    assert figure("Validation accuracy", output) > 85


def code_cells():
    return [cell for cell in json.loads(NOTEBOOK.read_text())["cells"] if cell["cell_type"] == "code"]


def test_the_notebook_runs_in_jupyter(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    for name, value in jobs.environment(tmp_path, MIRRORED_DEVICES="cpu", IPYTHONDIR=str(tmp_path)).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbclient.execute(nbformat.read(NOTEBOOK, 4), cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert_one_answer("".join(output.get("text", "") for output in outputs))
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 1


@pytest.mark.gpu
@pytest.mark.usefixtures("scratch")
def test_the_notebooks_code_runs_on_a_gpu(capsys):
    pytest.importorskip("matplotlib")
    exec("\n".join("".join(cell["source"]) for cell in code_cells()), {})
    assert_one_answer(capsys.readouterr().out)


def test_the_notebook_is_stored_without_outputs():
    assert not any(cell["outputs"] or cell["execution_count"] for cell in code_cells())


def test_the_manual_lists_every_example():
    listed = re.findall(r"\(\.\./examples/(.+?)\)", (EXAMPLES.parent / "docs/examples.md").read_text())
    assert sorted(listed) == sorted(path.name for path in EXAMPLES.glob("[a-z]*.*"))
