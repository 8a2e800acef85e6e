"""What generation needs: loops that a card steers, carries that are updated in place, and attention of one query."""

import numpy as np
import pytest

import mirrored
from mirrored import ops
from mirrored.backends import branching
from mirrored.compiler.check import check
from tests.compiler.test_control_flow import topology_of
from tests.helpers import compiled, program_of


def nested(x, w):
    """A loop that may not run at all, around another loop and a switch whose branches have products."""

    def step(i, y):
        y = ops.while_loop(lambda z: ops.max(ops.abs(z)) > 0.8, lambda z: ops.tanh(z @ w) / 2, y)
        return i + 1, ops.switch(i % 3, [lambda: y @ w, lambda: y, lambda: 3 * ops.sin(y @ w @ w)])

    return ops.while_loop(lambda i, _: i < ops.max(x), step, (0, x))


@pytest.fixture
def choices(monkeypatch):
    """What the host has read from GPUs between basic blocks."""
    read, found = branching._read, []

    def reading(buffer, backend, blocks):
        found.extend([buffer] * (backend.devices[0].kind == "gpu"))
        return read(buffer, backend, blocks)

    monkeypatch.setattr(branching, "_read", reading)
    return found


def assert_runs_nested(rng, devices):
    function = mirrored.function(nested)
    for most in (7, -1, 4):
        x, w = rng.normal(size=(2, 4, 4)).astype("float32")
        x += most - x.max()
        with mirrored.MirroredStrategy(devices):
            found = function(x, w)
        for got, wanted in zip(found, compiled(nested, x, w), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 2])
def test_a_card_makes_its_own_choices(rng, choices, count):
    assert_runs_nested(rng, mirrored.list_devices("gpu")[:1] * count)
    assert bool(choices) == (mirrored.devices.cards.driver_version() < 12080)


@pytest.mark.parametrize("count", [1, 2])
def test_a_fake_card_makes_its_own_choices(rng, machine, choices, count):
    machine(1, computes=True)
    assert_runs_nested(rng, ["gpu:0"] * count)
    assert not choices


@pytest.mark.parametrize("obstacle", ["an old driver", "a refusal", "two cards", "slices"])
def test_the_host_chooses_where_a_graph_cannot(rng, machine, choices, obstacle):
    fake = machine(2, computes=True, version=12070 if obstacle == "an old driver" else 13000)
    fake.refuses_conditionals, gpus = obstacle == "a refusal", mirrored.list_devices("gpu")
    assert_runs_nested(rng, {"two cards": gpus, "slices": gpus[0].split(2)}.get(obstacle, gpus[:1]))
    assert choices


def test_a_loop_that_prints_is_left_to_the_host(machine, capsys):
    machine(1, computes=True)

    def step(i):
        mirrored.debug.print("at {}", i)
        return i + 1

    compiled(lambda n: ops.while_loop(lambda i: i < n[0], step, 0), np.array([2], "int32"), backend="gpu")
    assert capsys.readouterr().out.split() == ["at", "0", "at", "1"]


def own_cache(at, cache, total):
    cache = ops.slice_update(cache, (0, 0, at), total[:, :, None] + ops.ones((1, 1, 2)))
    return cache, ops.tanh(ops.sum(cache, 2))


def stacked_cache(at, cache, total):
    for layer in range(3):
        cache = ops.slice_update(cache, (0, layer, at), total[:, ::-2, None][:, :1])
        total = ops.tanh(total @ cache[:, :, :3][0])
    return cache, total


def old_value_read_later(at, cache, total):
    new = ops.slice_update(cache, (0, 0, -at), total[:, :, None])
    return new, ops.tanh(ops.sum(new * new - cache, 2))


def block_from_itself(at, cache, total):
    return ops.slice_update(cache, (0, 0, at), cache[:, :, 2::-1]), total


def middle_value_read_later(at, cache, total):
    middle = ops.slice_update(cache, (0, 0, at), total[:, :, None])
    new = ops.slice_update(middle, (0, 1, at), 2 * total[:, :1, None])
    return new, ops.tanh(ops.sum(new * middle, 2))


IN_PLACE, COPIED = [own_cache, stacked_cache], [old_value_read_later, block_from_itself, middle_value_read_later]


def looping(update):
    return lambda *carries: ops.while_loop(lambda at, *_: at < 9, lambda *x: (x[0] + 1, *update(*x)), (0, *carries))[1:]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("update", IN_PLACE + COPIED)
def test_updates_of_a_carry_match_python(rng, backend, update, count):
    arrays = rng.normal(size=(4, 3, 8)).astype("float32"), rng.normal(size=(4, 3)).astype("float32")
    with mirrored.device("cpu"):
        expected = looping(update)(*arrays)
    for got, wanted in zip(compiled(looping(update), *arrays, backend=backend, count=count), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    check(program_of(looping(update), *arrays, count=count), topology_of(count))


@pytest.mark.parametrize("update", IN_PLACE)
def test_an_iteration_never_copies_the_cache(update):
    cache = np.ones((4, 3, 8), "float32")
    program = program_of(looping(update), cache, np.ones((4, 3), "float32"))
    body = [program.instructions[position] for position in program.basic_blocks[1].positions]
    assert {i.op for i in body if any(y.shape == cache.shape for y in i.outputs)} == {"update_slice"}


def test_the_gradient_of_updates_in_a_scan(rng, backend):
    def gradients(unroll, cache, total):
        with mirrored.GradientTape() as tape:
            steps = ops.arange(5)
            last = ops.scan(lambda carries, at: (own_cache(at, *carries), None), (cache, total), steps, unroll=unroll)
            loss = ops.sum(last[0][0] ** 2) + ops.sum(last[0][1])
        return tape.gradient(loss, [cache, total])

    arrays = rng.normal(size=(4, 3, 8)), rng.normal(size=(4, 3))
    rolled = compiled(lambda *x: gradients(False, *x), *arrays, backend=backend)
    for got, wanted in zip(rolled, compiled(lambda *x: gradients(True, *x), *arrays), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-9)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_attention_of_one_query_is_a_row_of_the_whole(rng, backend, dtype):
    q, k, v = (rng.normal(size=(3, 40, heads, 8)).astype(dtype) for heads in (4, 2, 2))
    mask = rng.random((3, 1, 40, 40)) < np.array([0, 0.3, 1])[:, None, None, None]

    def attend(q, k, v, mask):
        return ops.dot_product_attention(q[:, 7:8], k, v, mask=mask[:, :, 7:8])

    assert "decoding_attention" in {i.op for i in program_of(attend, q, k, v, mask).instructions}
    with mirrored.device("cpu"):
        wanted = np.asarray(ops.dot_product_attention(q, k, v, mask=mask))[:, 7:8]
    found = compiled(attend, q, k, v, mask, backend=backend, count=2)
    np.testing.assert_allclose(found, wanted, atol=1e-5 if dtype == "float32" else 4e-3)
