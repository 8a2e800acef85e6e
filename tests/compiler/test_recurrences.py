"""Fused recurrences: their gradients, and which of them the compiler pairs."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import mirrored
from mirrored import GradientTape, layers, ops
from mirrored.compiler.program import MAIN_STREAM, SIDE_STREAM
from mirrored.devices import links
from mirrored.devices.device import Placement
from mirrored.devices.interconnect import Speeds
from mirrored.graph.cells import Gru, Lstm, Simple
from mirrored.graph.tensor import Tensor
from mirrored.runtime.function import Function
from tests.backends.recurrence_cases import OPS, Recurrences, plan_as_on
from tests.helpers import compiled, program_of, replicas

CASES = [
    Recurrences(Lstm, 2, "float64", count=2),
    Recurrences(Gru, 3, "float64", count=2, activation="relu"),
    Recurrences(Simple, 3, "float64", masked=False, sequences=False),
]


def gradients_of(function):
    def gradients(*operands):
        with GradientTape() as tape:
            total = sum(ops.sum(ops.sin(y)) for y in function(*operands))
        found = tape.gradient(total, operands[:4])
        return [total, *(ops.zeros_like(x) if g is None else g for x, g in zip(operands, found, strict=False))]

    return gradients


def in_a_loop(case):
    def function(x, *others):
        return ops.scan(lambda scale, _: (scale / 2, case.forward(x * scale, *others)), x[0, 0, 0, 0], length=2)[1]

    return function


@pytest.mark.parametrize(
    ("case", "wrap"),
    [
        *((case, lambda case: case.forward) for case in CASES),
        *((case._replace(count=1), lambda case: gradients_of(case.forward)) for case in CASES[:2]),
        (CASES[0], lambda case: mirrored.remat(case.forward)),
        (CASES[0], in_a_loop),
    ],
    ids=["lstm", "gru", "simple", "second of lstm", "second of gru", "remat", "in a loop"],
)
def test_gradients_match_finite_differences(case, wrap, rng):
    arrays, function = case.operands(rng), gradients_of(wrap(case))
    step = Function(lambda data: function(*data), replicas("cpu").devices)
    direction = [1e-6 * rng.normal(size=x.shape) for x in arrays[:4]]
    moved = [[x + sign * d for x, d in zip(arrays, direction, strict=False)] for sign in (1, -1)]
    above, below = (float(step([*floats, *arrays[4:]])[0]) for floats in moved)
    predicted = sum(np.sum(np.asarray(g) * d) for g, d in zip(step(arrays)[1:], direction, strict=True))
    assert predicted == pytest.approx((above - below) / 2, rel=1e-5)


def recurrences_in(function, monkeypatch):
    """For each, how many it runs, and whether it saves anything for a gradient."""
    plan_as_on((9, 0), monkeypatch)
    instructions = program_of(function, np.zeros((4, 3, 2), "float32")).instructions
    return [(len(i.inputs) // len(i.attrs["roles"]), i.attrs.get("saves")) for i in instructions if i.op in OPS]


def trained(function):
    return lambda x: gradients_of(lambda x: [function(x)])(x)


def test_the_directions_of_a_layer_run_together_but_stacked_layers_do_not(monkeypatch):
    stack = [layers.LSTM(2, return_sequences=True) for _ in range(2)]
    model = mirrored.Sequential([*stack, layers.Bidirectional(layers.LSTM(2))])
    assert recurrences_in(model, monkeypatch) == [(1, False), (1, False), (2, False)]
    forward, backward = [(1, True), (1, True), (2, True)], [(2, None), (1, None), (1, None)]
    assert recurrences_in(trained(model), monkeypatch) == forward + backward


def test_a_recomputation_is_not_paired_with_the_first_pass(monkeypatch):
    layer = layers.GRU(2)
    layer.build((4, 3, 2))
    assert recurrences_in(trained(mirrored.remat(layer)), monkeypatch) == [(1, False), (1, True), (1, None)]


def test_unlike_recurrences_stay_apart(monkeypatch):
    layer = layers.Bidirectional(layers.GRU(2), backward_layer=layers.GRU(3, go_backwards=True))
    assert recurrences_in(layer, monkeypatch) == [(1, False), (1, False)]


@pytest.mark.parametrize(
    ("rows", "alike", "has_kernel"), [(8, True, True), (8, False, False), (2048, True, True), (8192, True, False)]
)
def test_unlike_workers_and_huge_batches_take_scans(rows, alike, has_kernel, monkeypatch):
    plan_as_on((9, 0), monkeypatch)
    layer, devices = layers.LSTM(256, recurrent_initializer="zeros"), replicas("cpu", 2).devices
    topology = replace(links.usable(Placement(devices)), _nodes=(0, 1), _speeds=Speeds(alike=alike))
    function = Function(lambda data: layer(*data), devices[:1])
    program = function.program_for((Tensor((rows, 3, 2), "float32"),), topology)
    assert any(i.op in OPS for i in program.instructions) == has_kernel


@pytest.mark.parametrize("count", [1, 3])
def test_paired_scans_give_what_each_gives_in_python(count, rng):
    layer = layers.Bidirectional(layers.GRU(3, return_sequences=True, bias_initializer="random_normal"))
    x, mask = rng.normal(size=(4, 5, 2)).astype("float32"), rng.random((4, 5)) < 0.7
    wanted = layer(x, mask=mask)
    np.testing.assert_allclose(compiled(lambda x, mask: layer(x, mask=mask), x, mask, count=count), wanted, atol=1e-6)


@pytest.mark.parametrize("count", [1, 2])
def test_other_cells_directions_run_on_two_streams_that_seldom_wait(count, rng):
    layer = layers.Bidirectional(layers.GRU(40, reset_after=False, return_sequences=True))
    x, function = rng.normal(size=(128, 16, 2)).astype("float32"), trained(layer)
    instructions = [i for i in program_of(function, x, count=count).instructions if i.stream.replica == 0]
    products = Counter(i.stream.role for i in instructions if i.op == "matmul")
    assert min(products[MAIN_STREAM], products[SIDE_STREAM]) >= 16 * 2 * 2 - 2
    assert sum(bool(i.waits) for i in instructions) < 16
    for found, wanted in zip(compiled(function, x, count=count), function(ops.convert_to_tensor(x)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)
