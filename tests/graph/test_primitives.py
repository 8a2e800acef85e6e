"""What every definition has, and what the compiler makes of a new one."""

import numpy as np
import pytest

from mirrored import GradientTape, ops
from mirrored.compiler.graph import Graph
from mirrored.compiler.program import Slot
from mirrored.compiler.verifier import MalformedGraphError, verify
from mirrored.graph import primitive
from mirrored.graph.elementwise import ADD, CAST
from mirrored.graph.primitive import Kind, Primitive, like_first
from mirrored.graph.printer import format_graph
from mirrored.graph.tensor import Node, Tensor, constant
from mirrored.graph.trace import emit
from tests.helpers import compiled, program_of


@pytest.fixture
def swish():
    """A fused primitive with no rule but its shape and its decomposition."""
    yield Primitive("swish", Kind.KERNEL, like_first, decomposition=lambda x: [x * ops.sigmoid(x)])
    del primitive.PRIMITIVES["swish"]


def test_a_decomposition_stands_in_for_every_missing_rule(backend, swish, rng):
    def with_slope(x):
        with GradientTape() as tape:
            y = emit(swish, [x])
        return y, tape.gradient(y, x)

    x = rng.normal(size=(5, 3)).astype("float32")
    gate = 1 / (1 + np.exp(-x))
    y, slope = compiled(with_slope, x, backend=backend, count=2)
    np.testing.assert_allclose(y, x * gate, atol=1e-6)
    np.testing.assert_allclose(slope, gate + x * gate * (1 - gate), atol=1e-6)
    np.testing.assert_allclose(emit(swish, [constant(x)]), x * gate, atol=1e-6)
    assert {i.op for i in program_of(with_slope, x, count=2).instructions} == {"fused"}


def test_a_name_is_defined_once():
    with pytest.raises(ValueError, match="named 'add' already"):
        Primitive("add", Kind.ELEMENTWISE, like_first)


def small_graph():
    x = Tensor((4, 3), "float32")
    total = Node.of(ADD, [x, constant(1.5)])
    half = Node.of(CAST, total.outputs, dtype="float16")
    return Graph([total, half], {x: Slot("input")}, results=half.outputs)


def test_a_graph_prints_a_line_for_each_node():
    assert format_graph(small_graph()).splitlines() == [
        "graph(%0: float32[4, 3]):",
        "  %1: float32[4, 3] = add(%0, 1.5)",
        "  %2: float16[4, 3] = cast(%1, dtype=float16)",
        "  return %2",
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph.nodes.reverse(), "nothing before it defines"),
        (lambda graph: graph.nodes.append(graph.nodes[0]), "a second time"),
        (lambda graph: graph.nodes[1].attrs.update(dtype="int32"), "its shape rule gives"),
        (lambda graph: graph.nodes.pop(), "never stored"),
    ],
)
def test_the_verifier_names_the_pass_that_broke_a_graph(damage, message):
    graph = small_graph()
    verify(graph)
    damage(graph)
    with pytest.raises(MalformedGraphError, match=f"After fuse: .*{message}"):
        verify(graph, "fuse")


@pytest.mark.parametrize(("dtype", "largest"), [("int8", 127), ("uint8", 255), ("int16", 9000), ("int64", 2**30)])
@pytest.mark.parametrize("shapes", [[(3, 4), (4, 2)], [(4,), (2, 4, 3)], [(2, 3, 4), (4,)], [(2, 3, 4), (2, 4, 5)]])
def test_products_of_integers_are_exact(backend, dtype, largest, shapes, rng):
    a, b = (rng.integers(largest // 2, largest, shape).astype(dtype) for shape in shapes)
    found = compiled(lambda a: a @ constant(b), a, backend=backend)
    np.testing.assert_array_equal(found, a.astype("int64") @ b.astype("int64"))
