"""The Python in the README and in docs/ runs. docs/contributing.md says what a block may rely on."""

import datetime
import re
from pathlib import Path

import numpy as np
import pytest

import mirrored
from mirrored import layers
from mirrored.devices import discovery
from tests.manual.pages import GUIDES, PAGES, ROOT, blocks_of

SELF_CONTAINED = [ROOT / "README.md", ROOT / "docs/getting-started.md"]
BLOCKS = [block for page in PAGES for block in blocks_of(page)]
PLAIN = {page: found for page in PAGES if (found := [block for block in blocks_of(page) if not block.mark])}
ON_CARDS = [block for block in BLOCKS if block.mark == "fake cards"]


def build_and_compile():
    model = mirrored.Sequential([mirrored.Input((64,)), layers.Dense(16, "relu"), layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def usual_names():
    x = np.random.default_rng(0).random((128, 64), dtype="float32")
    Path("samples").mkdir()
    for number, row in enumerate(x):
        np.save(f"samples/{number:03}.npy", row)
    modules = {name: getattr(mirrored, name) for name in ("callbacks", "layers", "ops", "optimizers")}
    arrays = {name: np.ones(4, "float32") for name in ("first", "second", "source", "destination")}
    tools = {"mirrored": mirrored, "np": np, "datetime": datetime, "Path": Path, "build_and_compile": build_and_compile}
    return {**modules, **arrays, **tools, "model": build_and_compile(), "x": x, "y": x[:, :10].argmax(axis=1)}


@pytest.fixture
def any_gpu_exists(scratch, backend, monkeypatch):
    """`gpu:3` becomes the first card, or else the CPU."""
    first = mirrored.list_devices(backend)[0]
    find = discovery._find_gpu
    monkeypatch.setattr(
        discovery, "_find_gpu", lambda name, gpus: find(name, gpus) if isinstance(name, mirrored.Device) else first
    )
    if backend == "cpu":
        monkeypatch.setenv("MIRRORED_DEVICES", "cpu")


@pytest.mark.usefixtures("any_gpu_exists")
@pytest.mark.parametrize("page", sorted(PLAIN.keys() - {*SELF_CONTAINED, *GUIDES}), ids=lambda page: page.name)
def test_a_pages_code_runs(page, backend):
    names = usual_names()
    for block in PLAIN[page]:
        if "cupy." in block.source:
            names["cupy"] = pytest.importorskip("cupy") if backend == "gpu" else np
        if ".plot(" in block.source:
            pytest.importorskip("matplotlib")
        block.run(names)
    assert all(np.isfinite(weight).all() for weight in names["model"].get_weights())


@pytest.mark.usefixtures("any_gpu_exists")
@pytest.mark.parametrize("page", SELF_CONTAINED, ids=lambda page: page.name)
def test_a_first_page_learns_with_nothing_but_its_own_code(page):
    pytest.importorskip("sklearn")
    names = {}
    for block in PLAIN[page]:
        block.run(names)
    (saved,) = Path().glob("digits.*")
    assert mirrored.load_model(saved).evaluate(names["x"] / 16, names["y"], verbose=0)[1] > 0.9


@pytest.mark.usefixtures("scratch")
@pytest.mark.parametrize("block", ON_CARDS, ids=lambda block: f"{block.page.name}:{block.line}")
def test_code_for_several_cards_runs(block, machine):
    machine(4)
    try:
        block.run(usual_names())
    finally:
        mirrored.set_visible_devices(None)
    assert len(mirrored.list_devices("gpu")) == 4  # so it holds no claim


def test_no_block_is_left_out_by_mistake():
    assert len(BLOCKS) == sum(len(re.findall(r"^ *```py", page.read_text(encoding="utf-8"), re.M)) for page in PAGES)
    marks = "fake cards|by itself, with (tensorflow|torch)|skip, because .+"
    assert all(re.fullmatch(marks, block.mark) for block in BLOCKS if block.mark)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.+?\]\((docs/.+?)\)", PAGES[0].read_text(encoding="utf-8"), re.M)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


def test_contributors_are_sent_to_files_that_exist():
    paths = re.findall(r"`(\w+/[\w./]*)`", (ROOT / "docs/contributing.md").read_text(encoding="utf-8"))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_ci_runs_the_readmes_test_command():
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] in PAGES[0].read_text(encoding="utf-8").splitlines()
