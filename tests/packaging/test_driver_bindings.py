"""Our calls fit the installed `cuda-bindings`, whose signatures differ between CUDA 12 and 13."""

import ast
import contextlib
import inspect
import operator
from pathlib import Path
from types import SimpleNamespace

import pytest

from mirrored.backends import cuda
from mirrored.devices import cards

api = pytest.importorskip("cuda.bindings.driver")


def is_from_api(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node).startswith("api.")


def found(node):
    return operator.attrgetter(ast.unparse(node).removeprefix("api."))(api)


@pytest.mark.parametrize("file", ["driver.py", "memsets.py"])
def test_every_name_exists_and_is_given_as_many_arguments_as_it_takes(file):
    checked = 0
    for node in ast.walk(ast.parse(Path(cuda.__file__).with_name(file).read_text())):
        if is_from_api(node):
            found(node)
        if not isinstance(node, ast.Call) or any(isinstance(argument, ast.Starred) for argument in node.args):
            continue
        function, *arguments = node.args if ast.unparse(node.func).endswith(".call") else [node.func, *node.args]
        if is_from_api(function) and function.attr.startswith("cu"):
            inspect.signature(found(function)).bind(*arguments)
            checked += 1
    assert checked


class ContextWithOneMemset:
    """Its graph has a memset between two nodes. With no driver, the bindings still convert every argument."""

    def __init__(self):
        self.calls = []

    def kernel(self, source, name):
        return SimpleNamespace(handle=api.CUfunction(1))

    def call(self, function, *arguments):
        with contextlib.suppress(RuntimeError, OSError):  # that there is no driver
            function(*arguments)
        name = function.__name__.removesuffix("_v2")
        self.calls.append(name)
        return {
            "cuGraphNodeGetType": api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET,
            "cuGraphMemsetNodeGetParams": SimpleNamespace(dst=256, width=8, height=1, elementSize=4, value=0),
            "cuGraphAddKernelNode": api.CUgraphNode(2),
        }.get(name, [[api.CUgraphNode(3)], 1])


def test_the_bindings_take_the_arguments_that_replace_a_memset(monkeypatch):
    from mirrored.backends.cuda import memsets

    if cards.driver_version() is not None:
        pytest.skip("a real driver must not be given made-up handles")
    monkeypatch.setattr(cards, "driver_version", lambda: 12030)
    context = ContextWithOneMemset()
    memsets.replace_memsets(api.CUgraph(4), [SimpleNamespace(context=context, address=256, nbytes=32)])
    assert context.calls[-3:] == ["cuGraphAddKernelNode", "cuGraphAddDependencies", "cuGraphDestroyNode"]
