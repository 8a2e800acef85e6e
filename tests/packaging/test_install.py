"""Each way to install, into a new environment outside the checkout. `tox -e install` runs these."""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
TRAIN = """
import numpy as np
import mirrored

mirrored.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(256, 4))
with mirrored.MirroredStrategy(["cpu"] * 2):
    model = mirrored.Sequential([mirrored.Input((4,)), mirrored.layers.Dense(1)])
    model.compile(mirrored.optimizers.SGD(0.1), "mse")
    model.fit(x, x.sum(1), epochs=8)
model.save("model.keras")
assert mirrored.load_model("model.keras").evaluate(x, x.sum(1), verbose=0) < 1e-4
"""
TRAIN_WITH_KERAS = """
import numpy as np
import mirrored

mirrored.set_as_keras_backend()
import keras

assert keras.backend.backend() == "mirrored"
keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(256, 4))
with mirrored.MirroredStrategy(["cpu"] * 2):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(x, x.sum(1), epochs=8)
model.save("theirs.keras")
assert keras.saving.load_model("theirs.keras").evaluate(x, x.sum(1), verbose=0) < 1e-4
"""
# For each extra, a line that needs it, and what its error must say where the extra is missing.
USES = {
    "keras": ("mirrored.set_as_keras_backend()", "pip install 'mirrored[keras]'"),
    "images": ("mirrored.utils.save_img('image.png', np.eye(4)[..., None])", "pip install"),
    "onnx": ("mirrored.load_model('model.keras').export('model.onnx')", "pip install"),
    "plot": ("mirrored.utils.model_to_dot(mirrored.load_model('model.keras'))", "pip install"),
    "tensorboard": ("mirrored.callbacks.TensorBoard()", "pip install"),
}
# The CUDA extras are gigabytes. `tox -e cuda12` and `tox -e cuda13` install those.
CPU_EXTRAS = [
    extra
    for extra in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    if not extra.startswith(("cuda", "cupy"))
]


def attempt(*command, cwd):
    left_out = ("PYTHONPATH", "GIT_DIR", "KERAS_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(left_out)}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def run(*command, cwd):
    done = attempt(*command, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def sources():
    """What a commit of the whole working tree would hold."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    return {name for name in listed if (ROOT / name).is_file()}


@pytest.fixture(scope="module")
def package(sources):
    return {name for name in sources if name.startswith(("mirrored/", "keras_mirrored/"))}


@pytest.fixture(scope="module")
def built(sources, tmp_path_factory):
    """What to give pip, for each way."""
    clone = tmp_path_factory.mktemp("clone")
    for name in sources:
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, clone / name)
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), ("commit", "--no-verify", "-m", "Everything")):
        run("git", *settings, *command, cwd=clone)
    run(sys.executable, "-m", "build", "--sdist", "--wheel", cwd=clone)
    (wheel,), (sdist,) = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


def test_the_wheel_holds_the_package_and_its_licence_and_nothing_else(built, package):
    name, version, *tags = built["wheel"].stem.split("-")
    about = f"{name}-{version}.dist-info/"
    with zipfile.ZipFile(built["wheel"]) as wheel:
        assert {each for each in wheel.namelist() if not each.startswith(about)} == package
        assert wheel.read(about + "licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
        assert message_from_bytes(wheel.read(about + "METADATA"))["License-Expression"] == "MIT"
    kernels = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("mirrored/**/kernels/*") if path.is_file()}
    assert kernels
    assert kernels | {"keras_mirrored/__init__.py"} <= package  # so no rule of .gitignore hides one
    assert tags == ["py3", "none", "any"]
    assert f"## {version}" in (ROOT / "CHANGELOG.md").read_text().splitlines()


def test_the_sdist_holds_all_that_the_tests_and_the_manual_need(built, sources):
    with tarfile.open(built["sdist"]) as sdist:
        held = {member.name.partition("/")[2] for member in sdist if member.isfile()}
    assert {name for name in sources - held if not name.startswith(".")} == set()
    assert {name for name in held - sources if ".egg-info/" not in name} == {"PKG-INFO", "setup.cfg"}


@pytest.mark.parametrize(
    ("way", "extras"),
    [("wheel", []), ("sdist", []), ("git", []), ("wheel", ["keras"]), ("git", CPU_EXTRAS)],
    ids=["wheel", "sdist", "git", "wheel-keras", "git-extras"],
)
def test_it_installs_whole_and_trains(way, extras, built, package, tmp_path):
    venv.create(tmp_path / "env", symlinks=os.name != "nt")
    scripts = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")
    python = shutil.which("python", path=scripts)
    url = built[way] if way == "git" else built[way].as_uri()
    requirement = f"mirrored[{','.join(extras)}] @ {url}" if extras else url
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement, cwd=tmp_path)
    (installed,) = (tmp_path / "env").glob("[Ll]ib/**/site-packages/mirrored")
    tops = ("mirrored", "keras_mirrored")
    assert {f"{top}/{name}" for top in tops for name in files_in(installed.with_name(top))} == package

    run(python, "-W", "error", "-c", TRAIN, cwd=tmp_path)
    assert "dense" in run(scripts / "mirrored", "summary", "model.keras", cwd=tmp_path)
    if "keras" in extras:
        run(python, "-c", TRAIN_WITH_KERAS, cwd=tmp_path)
    for extra, (line, advice) in USES.items():
        done = attempt(python, "-c", f"import mirrored, numpy as np; {line}", cwd=tmp_path)
        assert done.returncode == (0 if extra in extras else 1), f"{extra}: {done.stderr}"
        assert extra in extras or advice in done.stderr.splitlines()[-1]
