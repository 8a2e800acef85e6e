"""What the compiler makes of loops and branches. `tests/ops/test_control.py` checks their values."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import mirrored
from mirrored import GradientTape, layers, ops
from mirrored.backends import spans
from mirrored.compiler.check import UnsafeProgramError, check
from mirrored.compiler.control import chunking
from mirrored.compiler.program import with_repeats
from mirrored.devices import links
from mirrored.devices.device import Placement
from mirrored.graph.control import switch
from mirrored.graph.tensor import Tensor
from mirrored.runtime.function import Function
from tests.compiler.orders import run_in_random_order
from tests.helpers import compiled, program_of, replicas


def function_for(body, count=1):
    return Function(lambda data: body(*data), replicas("cpu", count).devices)


def specs(*arrays):
    return tuple(Tensor(array.shape, array.dtype.name) for array in arrays)


def topology_of(count):
    return links.usable(Placement(replicas("cpu", count).devices))


def count_of(op, program):
    return sum(instruction.op == op for instruction in program.instructions)


def tagger(length, cell=None):
    recurrent = layers.LSTM(8, return_sequences=True) if cell is None else layers.RNN(cell, return_sequences=True)
    model = mirrored.Sequential(
        [
            mirrored.Input((length,), dtype="int32"),
            layers.Embedding(9, 8, mask_zero=True),
            layers.Bidirectional(recurrent),
            layers.Dense(3),
        ]
    )
    model.compile("sgd", "mse")
    return model


class MinimalCell(layers.Layer):
    state_size = 8

    def build(self, shape):
        self.kernel, self.recurrent, self.bias = (self.add_weight(s) for s in [(shape[-1], 8), (8, 8), (8,)])

    def call(self, x, states):
        h = ops.tanh(x @ self.kernel + states[0] @ self.recurrent + self.bias)
        return h, [h]


def rolled_step(model, length, count=1):
    x, y = np.ones((4, length), "int32"), np.ones((4, length, 3), "float32")
    function = Function(model.train_step, replicas("cpu", count).devices)
    return function.program_for(specs(x, y), topology_of(count), rolled=True)


@pytest.mark.parametrize("cell", [None, MinimalCell])
def test_a_longer_sequence_makes_no_more_instructions_to_plan(cell):
    short, long = (list(with_repeats(rolled_step(tagger(n, cell and cell()), n).instructions)) for n in (100, 1000))
    assert len(short) == len(long)
    assert 9 < sum(times for _, times in long) / sum(times for _, times in short) * 1.1 < 12


@pytest.mark.parametrize(("cell", "loops"), [(None, 1), (MinimalCell, 2)])  # an LSTM's two directions share one
def test_only_the_recurrent_product_stays_in_the_loop(cell, loops):
    def products(length):
        program = rolled_step(tagger(length, cell and cell()), length)
        return sum(times for i, times in with_repeats(program.instructions) if i.op == "matmul")

    assert products(128) - products(64) == 64 * loops * 2  # forward and backward


def test_plan_counts_every_step():
    model = tagger(64)
    x, y = np.ones((4, 64), "int32"), np.ones((4, 64, 3), "float32")
    planned = model.plan(4).launches
    model.train_on_batch(x, y)
    assert planned == len(model._programs.function("train").step_for(specs(x, y)).program.instructions)


@pytest.mark.parametrize("length", [6, 37, 200])
@pytest.mark.parametrize("total", [ops.sum, ops.mean])
def test_a_sum_over_steps_and_rows_needs_one_exchange(rng, length, total):
    def body(x):
        return ops.scan(lambda so_far, step: (so_far + total(step * step), None), 1.0, ops.transpose(x))[0]

    x = rng.normal(size=(7, length)).astype("float32")
    assert count_of("copy", program_of(body, x, count=2)) == count_of("copy", program_of(ops.sum, x, count=2))
    np.testing.assert_allclose(compiled(body, x, count=3), body(x), rtol=1e-5)


def test_the_exchange_of_a_recurrent_model_does_not_grow_with_its_length():
    def copies(length):
        program = rolled_step(tagger(length, MinimalCell()), length, count=2)
        return sum(times for i, times in with_repeats(program.instructions) if i.op == "copy")

    assert copies(40) == copies(400)


def heavy_or_not(x, w):
    return ops.cond(ops.sum(x) > 0, lambda: ops.tanh(x @ w[:4]) @ w[:4], lambda: -x)


def test_a_branch_that_is_not_taken_does_not_run(monkeypatch):
    calls, matmul = [], np.matmul
    monkeypatch.setattr(np, "matmul", lambda *args, **kwargs: calls.append(1) or matmul(*args, **kwargs))
    x = np.ones((4, 4), "float32")
    compiled(heavy_or_not, -x, x)
    assert not calls
    compiled(heavy_or_not, x, x)
    assert len(calls) == 2


def test_cheap_branches_need_no_help_from_the_host():
    x = np.ones((4, 4), "float32")
    assert not program_of(lambda x: ops.cond(ops.sum(x) > 0, lambda: x + 1, lambda: -x), x).basic_blocks
    assert program_of(heavy_or_not, x, x).basic_blocks


def test_recomputation_keeps_only_the_inputs_of_its_blocks(rng):
    weights = [mirrored.Variable(rng.normal(size=(64, 64)).astype("float32") / 8) for _ in range(48)]

    def gradients(wrap, x):
        def block(x, own):
            for w in own:
                x = ops.tanh(x @ w)
            return x

        with GradientTape() as tape:
            for start in range(0, 48, 8):
                x = wrap(block)(x, weights[start : start + 8])
        return tape.gradient(x, weights)

    x = rng.normal(size=(1024, 64)).astype("float32")
    plain, lean = (lambda x, wrap=wrap: gradients(wrap, x) for wrap in (lambda f: f, mirrored.remat))
    assert program_of(lean, x).arena_bytes[0] < 0.45 * program_of(plain, x).arena_bytes[0]
    np.testing.assert_array_equal(compiled(lean, x), compiled(plain, x))


def test_a_loop_that_saves_memory_is_not_made_into_one_large_product():
    def largest_score(x):
        return ops.scan(lambda best, rows: (ops.maximum(best, ops.max(rows @ x[0].T)), None), 0.0, x)[0]

    program = function_for(largest_score).program_for(specs(np.ones((200, 512, 4), "float32")), topology_of(1))
    assert program.arena_bytes[0] < 200 * 512 * 512 * 4 / 5


class RandomProgram:
    """Loops and branches in any nesting, over two (batch, 3) tensors and a scalar. `plain` writes them in Python."""

    def __init__(self, seed, w, plain):
        self.seed, self.w, self.plain = seed, w, plain

    def block(self, path, values):
        """Each block draws from a generator of its own, so it is the same however often it is called."""
        pick = random.Random(f"{self.seed} {path}")
        for n in range(pick.randint(1, 3)):
            kinds = [self.arithmetic] * 2 + [self.scan, self.scan, self.cond, self.loop, self.remat] * (len(path) < 2)
            values = pick.choice(kinds)(pick, (*path, n), *values)
        return values

    def arithmetic(self, pick, path, a, b, s):
        return pick.choice(
            [
                lambda: (b, a, s),
                lambda: (ops.tanh(a @ self.w + b), a, s),
                lambda: (a, ops.sin(b * s), s + ops.mean(a * b)),
                lambda: (a - ops.mean(b, 0), b, ops.cos(s)),
                lambda: (ops.softmax(a + b), ops.flip(b, 1), s),
                lambda: (ops.flip(a, 0), ops.ones_like(b) * s, ops.max(b) / 2),
                lambda: (ops.concatenate([b[:, :1], a[:, 1:]], 1), ops.tanh(b @ self.w[::-1]), s),
            ]
        )()

    def scan(self, pick, path, a, b, s):
        length, reverse = pick.choice([2, 3, 5]), pick.random() < 0.5

        def step(values, x):
            new = self.block(path, (values[0] / 2 + x @ self.w, *values[1:]))
            return new, (values[1], new[0] @ self.w, ops.sum(new[1]))

        xs = ops.stack([ops.cos(a * n) for n in range(length)])
        (a, b, s), (olds, news, sums) = ops.scan(step, (a, b, s), xs, reverse=reverse, unroll=self.plain or 1)
        return a + olds[1] / 2, b + ops.mean(news, 0), s + ops.mean(sums) / 20

    def cond(self, pick, path, a, b, s):
        holds = ops.sum(a * a) > (-1 if pick.random() < 0.5 else 1e9)
        branches = [lambda n=n: self.block((*path[:-1], (path[-1], n)), (a, b, s)) for n in range(2)]
        if not self.plain:
            return ops.cond(holds, *branches)
        return tuple(ops.where(holds, *pair) for pair in zip(branches[0](), branches[1](), strict=True))

    def loop(self, pick, path, *values):
        rounds = pick.randint(0, 3)
        if self.plain:
            return ops.fori_loop(0, rounds, lambda _, values: self.block(path, values), values)

        def goes_on(i, a, b, s):
            return (i < rounds) & ops.all(a < 1e9)

        return ops.while_loop(goes_on, lambda i, *values: (i + 1, *self.block(path, values)), (0, *values), 3)[1:]

    def remat(self, pick, path, *values):
        return (self.block if self.plain else mirrored.remat(self.block))(path, values)


def random_step(seed, w, plain):
    def body(a, b):
        with GradientTape() as tape:
            results = RandomProgram(seed, w.value, plain).block((), (a, b, ops.ones((), "float64")))
            total = ops.sum(results[0] * results[1]) + results[2]
        gradients = zip(tape.gradient(total, [a, b, w]), [a, b, w], strict=True)
        return [*results, *(ops.zeros_like(x) if g is None else g for g, x in gradients)]

    return body


@pytest.mark.parametrize("seed", range(16))
def test_random_loops_and_branches_do_what_python_would(seed, backend, monkeypatch):
    monkeypatch.setattr(chunking, "_MOST_STEPS", 1 + seed % 3)
    if seed % 2:
        monkeypatch.setattr(switch, "_CHEAP_ELEMENTS", 0)
        monkeypatch.setattr(switch, "_CHEAP_OPS_PER_RESULT", 0)
    rng, rows, count = np.random.default_rng(seed), [2, 5, 32, 64][seed % 4], [3, 2, 1, 2, 3][seed % 5]
    w, arrays = mirrored.Variable(rng.normal(size=(3, 3)) / 2, dtype="float64"), tuple(rng.normal(size=(2, rows, 3)))
    expected = compiled(random_step(seed, w, plain=True), *arrays)
    function = Function(lambda data: random_step(seed, w, plain=False)(*data), replicas(backend, count).devices)
    for found, wanted in zip(function(arrays), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9)
    step = function.step_for(specs(*arrays))
    check(step.program, links.usable(function.placement))
    if backend == "cpu":
        run_in_random_order(step, seed)
        for found, wanted in zip(step.results(), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("seed", [0, 5, 7])
def test_loops_and_branches_on_several_fake_cards(seed, machine, monkeypatch):
    monkeypatch.setattr(chunking, "_MOST_STEPS", 2)
    rng = np.random.default_rng(seed)
    w, arrays = mirrored.Variable(rng.normal(size=(3, 3)) / 2, dtype="float64"), rng.normal(size=(2, 5, 3))

    def body(plain, a, b):
        a = ops.while_loop(lambda a: ops.max(a) > 0.5, lambda a: ops.tanh(a @ w) / 2, a)
        return random_step(seed, w, plain)(a, b)

    expected = compiled(partial(body, True), *arrays)
    machine(3, computes=True)
    for found, wanted in zip(compiled(partial(body, False), *arrays, backend="gpu", count=3), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9)


def test_a_timeline_has_each_iteration_of_a_loop():
    runs = []
    with spans.recording(runs):
        compiled(lambda x: ops.while_loop(lambda y: ops.max(y) < 100, lambda y: y @ x, x), np.ones((2, 2), "float32"))
    (run,) = runs
    assert sum(run.program.instructions[span.positions[0]].op == "matmul" for span in run.spans) == 7
    assert [span.start for span in run.spans] == sorted(span.start for span in run.spans)


def shrinking(x):
    scale = ops.exp(x @ x[:4])
    return ops.while_loop(lambda y: ops.max(y) > 1, lambda y: ops.tanh(ops.sin(y * scale) @ x[:4]) @ x[:4], x)


def test_the_checker_sees_memory_that_the_next_iteration_needs():
    program = program_of(shrinking, np.ones((4, 4), "float32"))
    check(program, topology_of(1))
    before, body = (program.instructions[b.positions.start : b.positions.stop] for b in program.basic_blocks[:2])
    older = {y.slot for i in before for y in i.outputs if y.slot.kind == "temporary"}
    scale = next(
        x.slot for x in body[0].inputs if x.slot in older and all(x.slot != y.slot for i in body for y in i.outputs)
    )
    late = [i.outputs[0].slot for i in body if i.outputs[0].slot not in older and i.op == "fused"][-2]
    planted = replace(program, offsets=program.offsets | {(0, late): program.offsets[0, scale]})
    with pytest.raises(UnsafeProgramError, match="reuses memory"):
        check(planted, topology_of(1))


@pytest.mark.parametrize(("block", "message"), [(0, "selects none"), (2, "on some path")])
def test_the_checker_follows_every_path(block, message):
    x = np.ones((4, 4), "float32")
    program = program_of(heavy_or_not, x, x)
    check(program, topology_of(1))
    instructions, last = list(program.instructions), program.basic_blocks[block].positions[-1]
    instructions[last] = replace(instructions[last], outputs=())
    with pytest.raises(UnsafeProgramError, match=message):
        check(replace(program, instructions=instructions), topology_of(1))
