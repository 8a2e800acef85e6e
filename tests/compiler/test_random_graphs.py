"""Random graphs with gradients and assignments, compiled for any replica count, against a plain evaluation."""

import random

import numpy as np
import pytest

from mirrored import GradientTape, Variable, ops
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import Trace, tracing
from mirrored.runtime.function import Function
from tests.compiler.orders import run_in_random_order
from tests.helpers import replicas


def any_axis(x, pick):
    return pick.randrange(x.ndim)


def fitting(x, others, pick):
    """Another tensor that broadcasts to `x`."""
    return pick.choice([y for y in others if y.ndim <= x.ndim and all(map(divides, y.shape[::-1], x.shape[::-1]))])


def divides(size, whole):
    return size in (1, whole)


def reshaped(x, pick):
    first = pick.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
    return ops.reshape(x, pick.choice([(first, -1), (-1, x.shape[-1]), (1, *x.shape)[-3:] if x.ndim < 3 else (-1,)]))


def sliced(x, pick):
    axis = any_axis(x, pick)
    return x[(slice(None),) * axis + (slice(pick.randrange(x.shape[axis]), None, pick.choice([1, 2, -1])),)]


def product(x, others, pick):
    matrices = [y for y in others if y.ndim == 2 and x.shape[-1] in y.shape] or [ops.ones((x.shape[-1], 2), x.dtype)]
    y = pick.choice(matrices)
    return ops.tanh(x @ (y if y.shape[0] == x.shape[-1] else ops.transpose(y)))


STEPS = [
    lambda x, others, pick: x + fitting(x, others, pick),
    lambda x, others, pick: ops.tanh(x * fitting(x, others, pick)),
    lambda x, others, pick: ops.relu(x - 0.1),
    lambda x, others, pick: ops.mean(x, any_axis(x, pick), keepdims=x.ndim == 1 or pick.random() < 0.7),
    lambda x, others, pick: x - ops.mean(x, any_axis(x, pick), keepdims=True),
    lambda x, others, pick: ops.max(x, any_axis(x, pick), keepdims=True),
    lambda x, others, pick: ops.softmax(x, any_axis(x, pick)),
    lambda x, others, pick: ops.transpose(x, pick.sample(range(x.ndim), x.ndim)),
    lambda x, others, pick: reshaped(x, pick),
    lambda x, others, pick: sliced(x, pick),
    lambda x, others, pick: ops.concatenate([x, x * fitting(x, others, pick)], any_axis(x, pick)),
    lambda x, others, pick: ops.pad(x, [(pick.randrange(2), 0) for _ in x.shape]),
    product,
    product,
]


def step(x, weights, seed):
    pick = random.Random(seed)
    with GradientTape() as tape:
        pool = [x, x @ weights[0] + weights[1], *(weight.value for weight in weights)]
        for _ in range(25):
            source = pick.choice(pool[-3:] if pick.random() < 0.5 else pool[:2] + pool[5:])
            pool.append(pick.choice(STEPS)(source, pool, pick))
            pool[-1] = pool[-1] if pool[-1].size < 20_000 else pool[1]
        loss = sum(ops.mean(y * y) for y in pick.sample(pool[5:], 5))
    for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
        weight.assign(weight - (0 if gradient is None else gradient) + fitting(weight, pool, pick))
    return [loss, *pick.sample(pool, 3)]


def plainly(body, x):
    """The traced nodes one by one, with no pass of the compiler."""
    trace = Trace()
    with tracing(trace):
        results = body(source := trace.placeholder(x.shape, x.dtype.name))
    values = {source: x} | {versions[0]: cell.get() for cell, versions in trace.versions.items()}
    for node in trace.nodes:
        arrays = [values.get(y, y.data) for y in node.inputs]
        arrays = node.op.run(arrays, [y.dtype for y in node.outputs], node.attrs)
        values.update(zip(node.outputs, arrays, strict=True))
    return [values.get(y, y.data) for y in (*results, *(versions[-1] for versions in trace.versions.values()))]


def check(seed, backend):
    rng = np.random.default_rng(seed)
    rows, count = rng.choice([1, 2, 3, 4, 7, 8]), rng.choice([1, 2, 3, 5])
    x = rng.normal(size=(rows, *[(8,), (3, 8), (8, 8)][seed % 3]))
    weights = [Variable(rng.normal(size=shape), dtype="float64") for shape in ((8, 8), (8,), (8, 1))]
    wanted = plainly(lambda x: step(x, weights, seed), x)
    compiled = Function(lambda x: step(x, weights, seed), replicas(backend, count).devices).step_for(
        Tensor(x.shape, "float64")
    )
    if backend == "cpu":
        compiled._run = lambda: run_in_random_order(compiled, seed)
    compiled.write_inputs([x])
    compiled.run()
    for got, expected in zip([*compiled.results(), *(weight.numpy() for weight in weights)], wanted, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-8, err_msg=f"seed {seed}")


@pytest.mark.parametrize("first", [0, 25])
def test_random_graphs(backend, first):
    for seed in range(first, first + (25 if backend == "cpu" else 6)):
        check(seed, backend)
