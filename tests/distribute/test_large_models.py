"""Sharded state and recomputation: they save memory, are chosen only when needed, and change no answer."""

import gc
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, layers, optimizers, set_memory_limit
from mirrored.compiler import sharding
from mirrored.compiler.check import check
from mirrored.compiler.exchange import copies
from mirrored.devices import links, memory
from mirrored.devices.memory import budget_of
from mirrored.runtime.accumulating import AccumulatingStep
from tests.compiler.orders import run_in_random_order
from tests.forms import force
from tests.helpers import replicas
from tests.test_promises import ROWS, assert_close, dense, residual, subclassed, train, transformer

BOTH = {"shard_weights": True, "recompute": True}


@pytest.fixture
def _small_shards(monkeypatch):
    """The test models' variables are smaller than is worth sharding."""
    monkeypatch.setattr(sharding, "_LEAST_SHARDED_ELEMENTS", 8)
    monkeypatch.setattr(sharding, "_ALIGNED_ELEMENTS", 4)
    monkeypatch.setattr(sharding, "_ALIGNED_ROWS", 1)
    monkeypatch.setattr(copies, "_HOST_RING_BYTES", 1024)


@pytest.fixture
def cpu():
    gc.collect()
    yield mirrored.device("cpu")
    memory.lift_limits()


def strategy(backend, count, **options):
    return MirroredStrategy(replicas(backend, count).devices, **options)


def steps_of(model):
    return list(model._programs.function("train")._steps.values())


def programs_of(model):
    """The programs of its one training step, of which there are two if it accumulates gradients."""
    [step] = steps_of(model)
    return [step.program, step._light.program] if isinstance(step, AccumulatingStep) else [step.program]


class Tied(mirrored.Model):
    """A table that also gives the logits, a frozen layer, a constraint, a penalty and a loop."""

    def __init__(self):
        super().__init__()
        self.table, self.frozen = layers.Embedding(11, 6, "glorot_uniform"), layers.Dense(6, trainable=False)
        self.reader = layers.GRU(6, kernel_regularizer="l2", recurrent_constraint=mirrored.constraints.MaxNorm(0.5))

    def call(self, x):
        return self.frozen(self.reader(self.table(x))) @ self.table.embeddings[:3].T


def tied(rng):
    return Tied(), rng.integers(0, 11, (ROWS, 4))


class DeeplyTied(mirrored.Model):
    """A table and a kernel that are each used at both ends of the model."""

    def __init__(self, words=64, width=8):
        super().__init__()
        self.table, self.ends = layers.Embedding(words, width, "glorot_uniform"), layers.Dense(width, "tanh")
        self.middle = mirrored.Sequential([layers.Dense(width, "tanh") for _ in range(3)])

    def call(self, x):
        logits = self.ends(self.middle(self.ends(self.table(x)))) @ mirrored.ops.transpose(self.table.embeddings)
        return logits[:, 0, :3] + logits.mean()


def deeply_tied(rng):
    return DeeplyTied(), rng.integers(0, 64, (ROWS, 2))


@pytest.mark.usefixtures("_small_shards")
@pytest.mark.parametrize(
    ("build", "count", "options"),
    [
        (dense, 8, {"shard_weights": True, "all_reduce": "ring"}),
        (residual, 3, BOTH | {"all_reduce": "host"}),
        (residual, 1, {"recompute": True}),
        (transformer, 2, BOTH | {"all_reduce": "tree"}),
        (subclassed, 3, BOTH),
        (tied, 3, BOTH),
        (deeply_tied, 3, BOTH),
    ],
)
def test_one_answer(backend, build, count, options):
    model, got = train(build, strategy(backend, count, **options), epochs=2)
    assert_close(got, train(build, replicas("cpu"), epochs=2)[1])
    for step in steps_of(model):
        assert bool(step.program.sharded_state) == ("shard_weights" in options)
        check(step.program, links.usable(model._programs.placement))


@pytest.mark.usefixtures("_small_shards")
@pytest.mark.parametrize(
    ("form", "make"),
    [
        ("reduced", lambda: optimizers.AdamW(0.01, amsgrad=True, global_clipnorm=0.1)),
        ("reduced", lambda: optimizers.SGD(0.05, momentum=0.5, gradient_accumulation_steps=3, use_ema=True)),
        ("gathered", lambda: optimizers.RMSprop(0.001, clipnorm=0.1)),
        ("gathered", lambda: optimizers.Nadam(0.01, weight_decay=0.1)),
    ],
)
def test_every_optimizer_keeps_its_state_in_shards(backend, form, make, monkeypatch):
    force(form, monkeypatch)
    (one, wanted), (model, got) = (train(tied, strategy(backend, n, shard_weights=True), make(), 2) for n in (1, 3))
    assert_close([*got, *model.optimizer.variables], [*wanted, *one.optimizer.variables])


@pytest.mark.usefixtures("_small_shards")
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_half_precision_weights_are_gathered_as_halves(policy):
    mirrored.mixed_precision.set_global_policy(policy)
    model, got = train(transformer, strategy("cpu", 2, **BOTH), epochs=1)
    assert_close(got, train(transformer, strategy("cpu", 2), epochs=1)[1], 1e-2)
    copies = [i.inputs[0] for i in steps_of(model)[0].program.instructions if i.op == "copy"]
    assert policy.removeprefix("mixed_") in {source.dtype for source in copies if source.slot.kind == "state"}


@pytest.mark.usefixtures("_small_shards")
@pytest.mark.parametrize("algorithm", ["direct", "ring", "host"])
def test_every_legal_order_of_the_streams_gives_the_same_bits(algorithm):
    def weights(seed):
        model = train(transformer, strategy("cpu", 3, **BOTH, all_reduce=algorithm), epochs=1)[0]
        model.train_on_batch(np.arange(48).reshape(8, 6) % 20, np.arange(8) % 3)
        step = steps_of(model)[-1]
        step.run() if seed is None else run_in_random_order(step, seed)
        return model.get_weights()

    for a, b in zip(weights(None), weights(1), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.usefixtures("_small_shards")
@pytest.mark.parametrize(("build", "algorithm"), [(tied, "auto"), (tied, "host"), (deeply_tied, "auto")])
def test_on_several_fake_cards(machine, build, algorithm):
    wanted = train(build, replicas("cpu"), epochs=1)[1]
    machine(3, computes=True)
    assert_close(train(build, MirroredStrategy(**BOTH, all_reduce=algorithm), epochs=1)[1], wanted)


def stack(depth=12, width=256):
    mirrored.utils.set_random_seed(0)
    model = mirrored.Sequential([mirrored.Input((width,)), *(layers.Dense(width, "tanh") for _ in range(depth))])
    model.compile(optimizers.SGD(0.1, momentum=0.5), "mse")
    return model


def rows(count, width=256):
    return np.random.default_rng(0).normal(size=(2, count, width)).astype("float32")


@pytest.mark.parametrize("count", [2, 3, 8])
def test_each_replica_holds_its_share_of_the_state(cpu, count):
    with cpu:
        alone = stack(24).plan(8)
    start, layer = budget_of(cpu).used, 256 * 256 * 4
    with strategy("cpu", count, shard_weights=True):
        model = stack(24)
        plan = model.plan(8)
        model.train_on_batch(*rows(8))
    assert plan.shards_weights
    assert "sharded" in repr(plan)
    assert plan.bytes_per_device <= 1.15 / count * alone.bytes_per_device + 2 * layer
    assert budget_of(cpu).used - start <= count * plan.bytes_per_device


@pytest.mark.parametrize("algorithm", ["direct", "host"])
def test_only_the_rows_that_a_batch_names_travel(backend, rng, algorithm):
    def trained(strategy):
        mirrored.utils.set_random_seed(0)
        model = mirrored.Sequential([mirrored.Input((3,), dtype="int32"), layers.Embedding(5003, 24), layers.Dense(2)])
        model.compile(optimizers.SGD(0.5, momentum=0.5), "mse")
        with strategy:
            model.fit(x, y, 10, epochs=2, verbose=0)
            return model.plan(10), model.get_weights()

    x, y = rng.choice([0, 1, 1668, 1672, 3000, 5002], (21, 3)), rng.normal(size=(21, 3, 2))
    plan, got = trained(strategy(backend, 3, shard_weights=True, all_reduce=algorithm))
    assert_close(got, trained(replicas("cpu"))[1])
    assert plan.bytes_sent < got[0].nbytes / 20
    assert plan.temporary_bytes < got[0].nbytes / 2


def test_a_sharded_table_has_no_whole_gradient_however_fast_the_links(machine):
    machine(1)
    with MirroredStrategy([0, 0, 0], shard_weights=True):
        model = mirrored.Sequential([mirrored.Input((3,), dtype="int32"), layers.Embedding(5003, 24), layers.Dense(2)])
        model.compile("sgd", "mse")
        assert model.plan(10).temporary_bytes < 4 * model.count_params() / 2


@pytest.mark.parametrize(("policy", "cycle"), [("float32", None), ("mixed_float16", None), ("float32", 2)])
def test_a_tied_tables_gradient_is_not_held_whole_through_the_backward_pass(policy, cycle):
    mirrored.mixed_precision.set_global_policy(policy)
    model, x = DeeplyTied(2048, 24), np.ones((32, 4), "int32")
    model(x)
    with strategy("cpu", 4, **BOTH):
        model.compile(optimizers.SGD(gradient_accumulation_steps=cycle), "mse")
        model.train_on_batch(x, np.ones((32, 3)))
    for program in programs_of(model):
        own = [i for i in program.instructions if i.stream.replica == 0]
        last_whole = max(n for n, i in enumerate(own) if any(x.size == 2048 * 24 for x, _ in i.accesses()))
        assert sum(i.op == "matmul" for i in own[last_whole:]) >= 8  # the other layers' gradients


def test_accumulating_steps_send_only_the_rows_that_a_batch_names():
    with strategy("cpu", 3, shard_weights=True):
        model = mirrored.Sequential([mirrored.Input((3,), dtype="int32"), layers.Embedding(5003, 24), layers.Dense(2)])
        model.compile(optimizers.SGD(gradient_accumulation_steps=2), "mse")
        model.train_on_batch(np.ones((10, 3), "int32"), np.ones((10, 3, 2)))
    copied = [sum(i.inputs[0].nbytes for i in p.instructions if i.op == "copy") for p in programs_of(model)]
    assert len(copied) == 2
    assert max(copied) < 4 * model.count_params() / 10


def test_recomputation_keeps_a_fraction_of_the_activations():
    plain, lean = (model.plan(4096) for recompute in (False, True) for model in [under(recompute=recompute)])
    assert (plain.recomputes, lean.recomputes) == (False, True)
    assert lean.temporary_bytes < plain.temporary_bytes / 2


def test_recomputed_activations_are_not_kept_for_the_check_of_the_gradients():
    with strategy("cpu", 1, recompute=True):
        model = stack(24, 1024)
        gradients, activations = 4 * model.count_params(), 4 * 24 * 128 * 1024
        assert model.plan(128).temporary_bytes < gradients + activations


def under(**options):
    with strategy("cpu", 1, **options):
        return stack(48, 32)


@pytest.mark.parametrize(
    ("batch", "share", "chosen"), [(8, 1.2, (False, False)), (8, 0.6, (True, False)), (4096, 0.8, (None, True))]
)
def test_the_planner_saves_only_as_much_as_it_must(cpu, batch, share, chosen):
    x, y = rows(2 * batch + 1)  # and a last batch of one row
    with strategy("cpu", 4):
        free, model = stack(), stack()
        wanted = free.fit(x, y, batch, shuffle=False, verbose=0).history["loss"], free.get_weights()[0]
        needed = 4 * free.plan(batch).bytes_per_device
        del free
        gc.collect()
        set_memory_limit(budget_of(cpu).used + int(share * needed), [cpu])
        plan = model.plan(batch)
        assert all(a in (None, b) for a, b in zip(chosen, (plan.shards_weights, plan.recomputes), strict=True))
        assert_close([model.fit(x, y, batch, shuffle=False, verbose=0).history["loss"], model.get_weights()[0]], wanted)


def test_a_model_that_has_predicted_whole_can_still_train_in_shards(cpu):
    x, y = rows(8)
    with strategy("cpu", 4):
        model = stack()
        set_memory_limit(budget_of(cpu).used + int(1.6 * 4 * 4 * model.count_params()), [cpu])
        before = model.predict(x, verbose=0)
        assert model.train_on_batch(x, y) == pytest.approx(np.mean((before - y) ** 2), rel=1e-5)
        assert model.evaluate(x, y, verbose=0) < np.mean((before - y) ** 2)
    assert all(mirror.shards for mirror in model.weights[0].storage._mirrors.values())


def test_a_model_that_shares_the_layers_gives_up_its_whole_copies(cpu):
    x, y = rows(8)
    with strategy("cpu", 4):
        model = stack()
        twin = mirrored.Model(model.inputs, model.outputs)
        set_memory_limit(budget_of(cpu).used + int(1.4 * 4 * 4 * model.count_params()), [cpu])
        before = twin.predict(x, verbose=0)
        assert model.train_on_batch(x, y) == pytest.approx(np.mean((before - y) ** 2), rel=1e-5)
    assert all(mirror.shards for mirror in model.weights[0].storage._mirrors.values())


def test_the_advised_batch_size_may_have_the_memory_of_earlier_steps(cpu):
    with strategy("cpu", 1, recompute=False):
        model = stack(2)
        model.train_on_batch(*rows(600))
        set_memory_limit(budget_of(cpu).used + 1024, [cpu])
        with pytest.raises(MemoryError, match="A batch size of 512 would fit"):
            model.train_on_batch(*rows(1000))
        model.train_on_batch(*rows(512))


def test_when_nothing_fits_the_error_says_how_many_cards_would(machine):
    machine(4, computes=True)
    model, (x, y) = stack(12, 1024), rows(4, 1024)
    set_memory_limit(80 << 20)
    with mirrored.device(0), pytest.raises(MemoryError, match="It would fit on 3 such cards"):
        model.train_on_batch(x, y)
    with MirroredStrategy([0, 1, 2]):
        assert np.isfinite(model.train_on_batch(x, y))
    with MirroredStrategy([0, 1, 2], shard_weights=False), pytest.raises(MemoryError):
        stack(12, 1024).train_on_batch(x, y)


def test_a_sharded_model_saves_and_goes_on_with_another_number_of_replicas(tmp_path):
    x, y = rows(6)
    whole, model = stack(2), stack(2)
    whole.fit(x, y, epochs=2, shuffle=False, verbose=0)
    with strategy("cpu", 3, shard_weights=True):
        model.fit(x, y, shuffle=False, verbose=0)
        model.save(tmp_path / "model.keras")
    with strategy("cpu", 2, shard_weights=True):
        model = mirrored.load_model(tmp_path / "model.keras")
        model.fit(x, y, shuffle=False, verbose=0)
    assert_close(model.get_weights(), whole.get_weights())


def test_a_file_that_is_too_large_for_a_copy_on_each_replica_goes_straight_to_shards(cpu, tmp_path):
    (model := stack(4)).save(tmp_path / "model.keras")
    set_memory_limit(budget_of(cpu).used + 3 * 4 * model.count_params(), [cpu])
    with strategy("cpu", 4):
        assert mirrored.load_model(tmp_path / "model.keras").weights[0].storage.is_sharded


KILLED_SAVER = """
import itertools, os, signal, sys
import numpy as np, mirrored
from mirrored.runtime.storage import Mirror
assembled, count = Mirror.assembled, itertools.count()
with mirrored.MirroredStrategy(["cpu"] * 3, shard_weights=True):
    model = mirrored.load_model(sys.argv[1])
    model.train_on_batch(*np.ones((2, 6, 256)))
    Mirror.assembled = lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(count) == 2 else assembled(*args)
    model.save(sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signal")
def test_a_kill_in_the_middle_of_a_sharded_save_loses_nothing(tmp_path):
    model, path = stack(2), tmp_path / "model.keras"
    model.save(path)
    saver = subprocess.run([sys.executable, "-c", KILLED_SAVER, path], cwd=Path(__file__).parents[2])
    assert saver.returncode == -signal.SIGKILL
    np.testing.assert_equal(mirrored.load_model(path).get_weights(), model.get_weights())


def on_host(model):
    values = (variable.storage._value for variable in (*model.weights, *model.optimizer.variables))
    return sum(value.nbytes for value in values if isinstance(value, np.ndarray))


def test_the_host_never_holds_much_of_a_sharded_model(machine, tmp_path):
    machine(2, computes=True)
    model, (x, y) = stack(24, 512), rows(2, 512)
    state = 2 * 4 * model.count_params()

    with MirroredStrategy(shard_weights=True):
        model.save(tmp_path / "new.keras")
        assert on_host(model) < state / 100
        model.train_on_batch(x, y)
        model.save(tmp_path / "model.keras")
        loaded = mirrored.load_model(tmp_path / "model.keras")
        assert on_host(model) + on_host(loaded) < state / 100
        assert loaded.train_on_batch(x, y) == model.train_on_batch(x, y)


def test_moving_averages_start_and_end_without_a_copy_on_the_host():
    def trained(strategy):
        with strategy:
            model = stack(2, 512)
            for _ in range(2):  # from weights that are yet to be made, and then from trained ones
                model.compile(optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), "mse")
                model.optimizer.build(model.trainable_weights)
                held.append(on_host(model))
                assert_close([model.optimizer.variables[2].storage.peek()], [model.weights[0].storage.peek()], 0)
                model.fit(*rows(6, 512), 2, shuffle=False, verbose=0)
                held.append(on_host(model))
        return model.get_weights()

    held = []
    got = trained(strategy("cpu", 2, shard_weights=True))
    assert max(held) < got[0].nbytes / 20
    assert_close(got, trained(replicas("cpu")))


@pytest.mark.parametrize("option", ["shard_weights", "recompute"])
def test_bad_options_are_refused(option):
    with pytest.raises(ValueError, match=f"`{option}` must be 'auto', True or False"):
        MirroredStrategy(**{option: "yes"})
