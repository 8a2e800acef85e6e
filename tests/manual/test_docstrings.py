"""Every public callable has a docstring, what Keras lacks has an example, and the examples run."""

import doctest
import inspect
import subprocess
import sys
from functools import cached_property, reduce

import numpy as np
import pytest

import mirrored
from mirrored import layers, ops
from tests.released.surface import public_modules


def _exported():
    """Each public class and function, with all the paths by which users reach it."""
    paths = {}
    for module in public_modules():
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                paths.setdefault(value, []).append(f"{module.__name__}.{name}")
    return paths


def _members(cls):
    """Its public methods and properties, each under the name of the class that defines it."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        if not name.startswith("_") and owner.__module__.startswith("mirrored."):
            member = getattr(owner, name, None)  # what we leave out of Keras raises
            if inspect.isroutine(member) or isinstance(member, property | cached_property):
                yield f"{owner.__module__}.{owner.__name__}.{name}", owner, name


def _is_documented(value):
    # A class needs words of its own. Those that `dataclass` and `NamedTuple` write are only the signature.
    return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")


def _inherits_docstring(owner, name):
    return any(getattr(base, name).__doc__ for base in owner.__mro__ if name in vars(base))


def _has_example(value):
    return ">>>" in (value.__doc__ or "")


def _is_layer_strategy_or_function(value):
    return not inspect.isclass(value) or issubclass(value, layers.Layer) or value.__name__.endswith("Strategy")


NEEDS_A_NEW_PROCESS = "mirrored.set_as_keras_backend"  # this one may have imported Keras already
EXPORTED = _exported()
MEMBERS = {path: rest for cls in EXPORTED if inspect.isclass(cls) for path, *rest in _members(cls)}
EXAMPLES = {paths[0]: value for value, paths in EXPORTED.items() if _has_example(value)} | {
    path: getattr(*place) for path, place in MEMBERS.items() if _has_example(getattr(*place))
}


def test_every_public_callable_has_a_docstring():
    missing = [f"{value.__module__}.{value.__name__}" for value in EXPORTED if not _is_documented(value)]
    missing += [path for path, place in MEMBERS.items() if not _inherits_docstring(*place)]
    assert not missing, "\n".join(sorted(missing))


def test_what_keras_lacks_has_an_example():
    keras = pytest.importorskip("keras")

    def is_in_keras(path):
        return reduce(lambda owner, name: getattr(owner, name, None), path.split(".")[1:], keras) is not None

    ours = [value for value, paths in EXPORTED.items() if not any(map(is_in_keras, paths))]
    missing = [value for value in ours if _is_layer_strategy_or_function(value) and not _has_example(value)]
    assert not missing, "\n".join(sorted(f"{value.__module__}.{value.__name__}" for value in missing))


def test_the_example_of_the_keras_back_end_runs(tmp_path):
    pytest.importorskip("keras")
    file = tmp_path / "example.txt"
    file.write_text(f">>> import mirrored\n\n{inspect.getdoc(EXAMPLES[NEEDS_A_NEW_PROCESS])}")
    result = subprocess.run([sys.executable, "-m", "doctest", file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("path", [path for path in EXAMPLES if path != NEEDS_A_NEW_PROCESS])
def test_the_example_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIRRORED_LOCKS", str(tmp_path))
    names = {"mirrored": mirrored, "layers": layers, "ops": ops, "np": np}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(EXAMPLES[path]), names, path, None, None)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with mirrored.device("cpu"):
        outcome = runner.run(example, out=report.append)
    assert not outcome.failed, "".join(report)
