"""Run Keras's own tests on the mirrored back end, and count the results by folder.

    python tests/keras_backend/upstream/run.py ~/src/keras layers losses/losses_test.py --every 5

The tree is a checkout of keras-team/keras, since the package on PyPI has no tests. Only its tests are used: they run
against the installed Keras. Those in exclusions.txt run too, and are counted apart if they fail. Tests that fail run
again on JAX, if it is installed, and do not count if they fail there as well.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
FOLDERS = ["layers", "ops", "losses", "metrics", "optimizers", "callbacks", "trainers", "models", "saving"]
COLUMNS = ["passed", "failed", "excluded", "fails on JAX", "skipped"]
# The only edits: the trainer's tests look things up by the back end's name, and know no others.
EDITS = {
    'raise ImportError(f"Invalid backend: {backend.backend()}")': "from keras_mirrored.src.trainer import Trainer",
    "import JAXTrainer as Trainer": "import Trainer",
    "CPU_DEVICES[backend.backend()]": 'CPU_DEVICES.get(backend.backend(), "cpu")',
}


def copy_tests(tree, target):
    """Into a copy of the installed package, since some of them import others from beside its modules."""
    shutil.copytree(Path(find_spec("keras").origin).parent, target / "keras", dirs_exist_ok=True)
    source = tree / "keras" / "src"
    for path in [*source.rglob("*_test.py"), source / "testing" / "test_case.py"]:
        text, copy = path.read_text("utf-8"), target / path.relative_to(tree)
        for old, new in EDITS.items():
            text = text.replace(old, new)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text, "utf-8")
    for folder in source.rglob("test_data"):
        shutil.copytree(folder, target / folder.relative_to(tree), dirs_exist_ok=True)
    shutil.copy(HERE / "plugin.py", target / "conftest.py")


def run_pytest(folder, backend, arguments, choice):
    """Each test's outcome and message, by its id."""
    (folder / "choice.json").write_text(json.dumps(choice))
    settings = {"KERAS_BACKEND": backend, "KERAS_ALLOW_UNOFFICIAL_BACKEND": "1", "KERAS_HOME": str(folder / "home")}
    options = ["-q", "--tb=no", "-rN", "--disable-warnings", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, "--continue-on-collection-errors", *arguments]
    subprocess.run(command, cwd=folder, env=os.environ | settings, check=False)
    return json.loads((folder / "outcomes.json").read_text())


def exclusions():
    lines = (HERE / "exclusions.txt").read_text().splitlines()
    return [re.compile(line) for line in lines if line and not line.startswith("#")]


def classify(folder, outcomes):
    failed = [name for name, (outcome, _) in outcomes.items() if outcome == "failed"]
    on_jax = {}
    if failed and find_spec("jax"):
        on_jax = run_pytest(folder, "jax", sorted({name.split("::")[0] for name in failed}), {"only": failed})
    patterns = exclusions()
    for name in failed:
        if name in on_jax and on_jax[name][0] != "passed":
            outcomes[name][0] = "fails on JAX"
        elif any(pattern.search(name) for pattern in patterns):
            outcomes[name][0] = "excluded"


def report(outcomes):
    """The share is of the tests that pass here or on JAX, so an exclusion counts against it."""
    counts = defaultdict(Counter)
    for name, (outcome, message) in outcomes.items():
        counts[name.split("/")[2]][outcome] += 1
        if outcome == "failed":
            print(f"FAILED {name}: {message}")
    print("".join(f"{title:>14}" for title in ["folder", *COLUMNS, "share"]))
    for folder, count in counts.items():
        share = count["passed"] / max(count["passed"] + count["failed"] + count["excluded"], 1)
        print("".join(f"{cell:>14}" for cell in [folder, *(count[column] for column in COLUMNS), f"{share:.1%}"]))
    return any(count["failed"] for count in counts.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tree", type=Path, help="a checkout of keras-team/keras")
    parser.add_argument("paths", nargs="*", default=FOLDERS, help="folders or files under keras/src")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run about one test in N, always the same")
    options = parser.parse_args()
    if not (options.tree / "keras" / "src").is_dir():
        parser.error(f"{options.tree} has no folder keras/src.")
    with tempfile.TemporaryDirectory() as name:
        copy_tests(options.tree, Path(name))
        paths = [f"keras/src/{path}" for path in options.paths]
        outcomes = run_pytest(Path(name), "mirrored", paths, {"every": options.every})
        classify(Path(name), outcomes)
    return report(outcomes) if outcomes else "No test ran."


if __name__ == "__main__":
    sys.exit(main())
