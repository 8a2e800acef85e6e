"""A lookup's gradient stays row-sparse on GPUs, and changes no result."""

from collections import Counter

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, layers, ops, optimizers
from mirrored.compiler import pipeline
from mirrored.compiler.costs import Costs
from mirrored.graph.indexing import scatter_add
from mirrored.graph.reductions import all_finite, max_abs
from tests.backends.test_cuda_kernels import assert_close as assert_kernels_close
from tests.backends.test_emulated_kernels import emulated, emulator, slow_unless  # noqa: F401
from tests.emulator import COMPILER
from tests.helpers import compiled, replicas
from tests.test_promises import assert_close

ROWS, WIDTH = 4096, 8


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def cards(request):
    if request.param == "fake":
        request.getfixturevalue("machine")(3, computes=True)


@pytest.fixture
def programs(monkeypatch):
    """Those that have been compiled."""
    found, plan = [], pipeline.plan_memory
    monkeypatch.setattr(pipeline, "plan_memory", lambda program: found.append(plan(program)) or found[-1])
    return found


def ops_of(program):
    return Counter(each.op for each in program.instructions if each.stream.replica == 0)


def tagger(optimizer, rows=ROWS, width=WIDTH, tied=False):
    mirrored.utils.set_random_seed(0)
    table, tokens = layers.ReversibleEmbedding(rows, width), mirrored.Input((5,), dtype="int32")
    x = layers.GlobalAveragePooling1D()(table(tokens))
    model = mirrored.Model(tokens, table(x, reverse=True) if tied else layers.Dense(3)(x))
    model.compile(optimizer, mirrored.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def trained(scope, optimizer, rows=ROWS, **options):
    rng = np.random.default_rng(0)
    tokens = np.where(rng.random((29, 5)) < 0.5, rng.integers(0, 4, (29, 5)), rng.integers(0, rows, (29, 5)))
    with scope:
        model = tagger(optimizer(), rows, **options)
        model.fit(tokens, rng.integers(0, 3, 29), 14, epochs=2, verbose=0)
        return [*model.get_weights(), model.predict(tokens, verbose=0)]


@pytest.mark.parametrize(
    ("count", "optimizer", "options"),
    [
        (1, lambda: optimizers.AdamW(global_clipnorm=0.1), {}),
        (1, lambda: optimizers.SGD(0.5, gradient_accumulation_steps=2), {"width": 3}),
        (1, lambda: optimizers.SGD(0.5, momentum=0.9), {"tied": True}),
        (3, optimizers.Adam, {"rows": 1 << 16}),
    ],
)
def test_training_gives_the_dense_result(cards, programs, count, optimizer, options):
    wanted = trained(mirrored.device("cpu"), optimizer, **options)
    programs.clear()
    strategy = MirroredStrategy(replicas("gpu", count).devices, all_reduce="host")  # too slow for a dense gradient
    assert_close(trained(strategy, optimizer, **options), wanted)
    assert ops_of(programs[0])["sum_rows"] == 1
    assert not ops_of(programs[0])["scatter_add"]


@pytest.mark.parametrize(("width", "tied"), [(8, False), (50, False), (8, True)])
def test_a_table_that_is_updated_in_shards_is_gathered_only_if_it_is_read_whole(
    cards, programs, monkeypatch, width, tied
):
    wanted = trained(mirrored.device("cpu"), optimizers.Adam, width=width, tied=tied)
    programs.clear()
    monkeypatch.setattr(Costs, "passing", lambda _, nbytes: nbytes)  # as if the table were huge
    assert_close(trained(replicas("gpu", 3), optimizers.Adam, width=width, tied=tied), wanted)
    copied = [each.outputs[0] for each in programs[0].instructions if each.op == "copy"]
    assert programs[0].spread
    assert any(x.slot.kind == "state" and x.size > ROWS for x in copied) == tied


@pytest.mark.parametrize("name", ["1xpcie4", "2xpcie3", "8xnvlink", "2x2xnvlink"])
def test_nothing_as_large_as_the_table_is_held_or_sent(programs, name):
    mirrored.mixed_precision.set_global_policy("mixed_float16")
    plan, table_bytes = tagger(optimizers.Adam(), 1 << 17, 32).plan(64, name), 1 << 24
    assert max(plan.bytes_sent, *programs[-1].arena_bytes) < table_bytes / 10
    (scatter, *_) = (each for each in programs[-1].instructions if each.op == "sum_rows")
    assert scatter.inputs[0].dtype == "float16"


def test_unlike_cards_send_rows_too(machine, programs):
    machine(1)
    card = mirrored.device("gpu")
    with MirroredStrategy([card.split(2)[0], card.split(4)[3]]):
        assert tagger(optimizers.Adam(), 1 << 17, 32).plan(64).bytes_sent < 1 << 20


def test_a_product_gets_a_dense_table(cards, programs, rng):
    rows, indices = rng.normal(size=(1, 9, 4)).astype("float32"), rng.integers(0, 300, (1, 9), "int32")

    def function(rows, indices):
        table = scatter_add(rows, indices, 300)[0]
        return ops.transpose(table) @ table, table + 1

    assert_kernels_close(compiled(function, rows, indices, backend="gpu"), compiled(function, rows, indices))
    assert ops_of(programs[0])["scatter_add"] == 1


def readers(rows, indices):
    table = scatter_add(rows, indices, 700)
    flags = [all_finite([table]), max_abs([table]) < 3] if rows.dtype == "float32" else []
    return (
        table * 2,
        ops.reshape(table, (-1, 4)) + 1,
        ops.sum(table, 1),
        ops.sum(table * table, 2),
        ops.max(table[:, :500], 2),
        *flags,
    )


def repeating_rows(rng, width, dtype):
    rows, indices = (4 * rng.normal(size=(1, 60, width))).astype(dtype), rng.geometric(0.1, (1, 60)) ** 2
    return rows, indices.astype("int32")


READ = [(16, "float32"), (6, "float32"), (1, "float64"), (8, "float16"), (3, "int32")]


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "dtype"), READ)
def test_kernels_read_sparse_tables_on_a_card(programs, rng, width, dtype):
    arrays = repeating_rows(rng, width, dtype)
    assert_kernels_close(compiled(readers, *arrays, backend="gpu"), compiled(readers, *arrays))
    assert ops_of(programs[0])["sparse_fused"]


@pytest.mark.skipif(not COMPILER, reason="it needs g++")
@pytest.mark.parametrize(("width", "dtype"), [slow_unless(width == 6, width, dtype) for width, dtype in READ])
def test_emulated_kernels_read_sparse_tables(emulated, monkeypatch, programs, rng, width, dtype):  # noqa: F811
    arrays, plan = repeating_rows(rng, width, dtype), pipeline.plan_memory
    wanted = compiled(readers, *arrays)
    monkeypatch.setattr(pipeline, "plan_memory", lambda program: plan(pipeline.keep_rows_sparse(program)))
    assert_kernels_close(emulated(readers, *arrays, ops=["sum_rows", "sparse_fused"]), wanted)
    assert ops_of(programs[-1])["sparse_fused"]
