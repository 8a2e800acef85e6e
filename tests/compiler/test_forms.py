"""However a gradient is exchanged and a weight updated, the answer is one device's, and the cheap way is chosen."""

from dataclasses import replace

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, layers, optimizers
from mirrored.compiler import lower
from mirrored.compiler.costs import Costs
from mirrored.compiler.layouts import Sharded
from mirrored.compiler.program import ALIGNMENT
from mirrored.devices import links
from mirrored.devices.interconnect import Speeds
from mirrored.devices.speeds import speeds_of
from mirrored.graph.tensor import Tensor
from mirrored.training.compiled import ModelPrograms
from tests.forms import FORMS, force
from tests.helpers import replicas
from tests.machines import join_cpus_as
from tests.test_promises import assert_close, assert_mirrored, dense, residual, subclassed, train, transformer


def programs_of(model):
    return [step.program for step in model._programs.function("train")._steps.values()]


def is_sharded(program):
    return any(isinstance(layout, Sharded) for layout in program.spread.values())


@pytest.mark.parametrize("build", [residual, transformer])
def test_every_form_gives_one_answer(backend, build, monkeypatch):
    wanted, plans = train(build, replicas("cpu"), epochs=2)[1], set()
    for form in FORMS:
        with monkeypatch.context() as patch:
            force(form, patch)
            model, got = train(build, replicas(backend, 4), epochs=2)
            plans.add(model.plan(8).bytes_sent)
        assert_close(got, wanted)
        assert_mirrored(model, 4)
        assert all(is_sharded(program) == ("sharded" in form) for program in programs_of(model))
    assert len(plans) == len(FORMS)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.AdamW(0.01, amsgrad=True, global_clipnorm=0.1),
        lambda: optimizers.RMSprop(0.001, momentum=0.5, clipnorm=0.1, use_ema=True, ema_overwrite_frequency=3),
        lambda: optimizers.Nadam(0.01, clipvalue=0.05),
    ],
)
def test_a_sharded_optimizer_keeps_its_options_and_its_state(backend, make, monkeypatch):
    force("sharded", monkeypatch)
    (one, wanted), (model, got) = (train(subclassed, replicas(backend, count), make(), 2) for count in (1, 3))
    assert all(map(is_sharded, programs_of(model)))
    assert_close([*got, *model.optimizer.variables], [*wanted, *one.optimizer.variables])


def test_an_update_that_needs_whole_rows_is_not_sharded(monkeypatch):
    def constrained(rng):
        stack = [layers.Dense(16, "tanh", False, kernel_constraint="unit_norm"), layers.Dense(3, trainable=False)]
        return mirrored.Sequential([mirrored.Input((5,)), *stack]), rng.normal(size=(35, 5))

    force("sharded", monkeypatch)
    model, got = train(constrained, replicas("cpu", 2))
    assert not any(map(is_sharded, programs_of(model)))
    assert_close(got, train(constrained, replicas("cpu"))[1])


@pytest.mark.parametrize("form", FORMS[1:])
def test_an_overflow_in_one_share_skips_the_step_everywhere(backend, form, monkeypatch, rng):
    force(form, monkeypatch)
    mirrored.mixed_precision.set_global_policy("mixed_float16")
    x, y = rng.normal(size=(6, 16)) / 100, rng.normal(size=(6, 8)) / 100
    with replicas(backend, 2):
        model = mirrored.Sequential([mirrored.Input((16,)), layers.Dense(8, use_bias=False)])
        model.compile("adam", "mse")
        model.train_on_batch(x, y)
        before, spoilt = model.get_weights(), x.copy()
        spoilt[0, -1] = 6e4
        model.train_on_batch(spoilt, y)
        assert_close(model.get_weights(), before, tolerance=0)
        model.train_on_batch(x, y)
    assert int(model.optimizer.iterations) == 2
    assert (model.get_weights()[0] != before[0]).all()


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_weights_in_shares_can_be_read_set_and_used_between_steps(backend, policy, monkeypatch, rng):
    mirrored.mixed_precision.set_global_policy(policy)
    x, y = rng.normal(size=(8, 5)), rng.normal(size=(8, 3))

    def seen(form):
        force(form, monkeypatch)
        mirrored.utils.set_random_seed(1)
        with replicas(backend, 2):
            model, found = dense(rng)[0], []
            model.compile("adam", "mse")
            for look in (
                lambda: model.predict(x, verbose=0),
                lambda: model.get_weights()[0],
                lambda: model.train_on_batch(x[:1], y[:1]),
                lambda: model.layers[0].kernel.assign(model.layers[0].kernel * 2).numpy(),
                lambda: model.optimizer.variables[2].numpy(),
            ):
                found += [model.train_on_batch(x, y), look(), model.train_on_batch(x, y), look()]
        return found

    assert_close(seen("sharded"), seen("reduced"), tolerance=0)  # two parts have one sum


@pytest.mark.parametrize("algorithm", ["direct", "ring"])
def test_half_precision_gradients_travel_as_they_are_if_that_loses_nothing(backend, algorithm, monkeypatch, rng):
    mirrored.mixed_precision.set_global_policy("mixed_bfloat16")
    x, y = rng.normal(size=(6, 4, 4, 16)), rng.normal(size=(6, 2, 2, 32))

    def trained(form):
        force(form, monkeypatch)
        mirrored.utils.set_random_seed(1)
        with MirroredStrategy(replicas(backend, 2).devices, all_reduce=algorithm):
            model = wide(mirrored.Input((4, 4, 16)), layers.Conv2D(32, 3, use_bias=False))
            model.fit(x, y, epochs=3, verbose=0)
        largest = ALIGNMENT * (form == "sharded")  # the replicas exchange the largest element of their shards
        return model.get_weights(), (model.plan(6).bytes_sent - largest) / model.count_params()

    (wanted, whole), (got, shared) = trained("reduced"), trained("sharded")
    assert_close(got, wanted, tolerance=0)
    assert whole - shared == pytest.approx(2 if algorithm == "direct" else 1, abs=0.05)


def test_shares_of_a_gradient_can_travel_in_half_precision(backend, monkeypatch, rng):
    force("sharded", monkeypatch)
    x, y = rng.normal(size=(6, 64)), rng.normal(size=(6, 32))

    def stepped(**options):
        mirrored.utils.set_random_seed(1)
        with MirroredStrategy(replicas(backend, 3).devices, **options):
            model = mirrored.Sequential([mirrored.Input((64,)), layers.Dense(32, None, False, "zeros")])
            model.compile("sgd", "mse")
            model.train_on_batch(x, y)
        return model.get_weights()[0], model.plan(6).bytes_sent

    exact, sent = stepped()
    for algorithm in ("direct", "ring"):
        narrow, less = stepped(gradient_dtype="bfloat16", all_reduce=algorithm)
        assert 0 < abs(narrow - exact).max() < 2**-6 * abs(exact).max()
        assert less < 0.8 * sent


def wide(*stack):
    model = mirrored.Sequential(list(stack))
    model.compile("adam", "mse")
    return model


def test_a_wide_layer_sends_its_operands_unless_the_batch_is_large():
    model = wide(mirrored.Input((2048,)), layers.Dense(2048))
    gradient = 4 * model.count_params()
    assert model.plan(64, "2xpcie3").bytes_sent < 0.05 * gradient
    assert model.plan(8192, "2xpcie3").bytes_sent == pytest.approx(gradient, rel=0.01)


def test_a_large_embedding_sends_its_rows():
    model = wide(mirrored.Input((8,), dtype="int32"), layers.Embedding(50_000, 64))
    assert model.plan(64, "4xpcie4").bytes_sent < 0.05 * 4 * model.count_params()


def test_a_weight_is_judged_over_all_its_uses():
    def sent(uses):
        shared = layers.Dense(1024, use_bias=False)
        x = inputs = mirrored.Input((1024,))
        for _ in range(uses):
            x = shared(x)
        model = mirrored.Model(inputs, x)
        model.compile("adam", "mse")
        return model.plan(128, "2xpcie3").bytes_sent / (4 * model.count_params())

    assert sent(2) == pytest.approx(0.25, rel=0.01)
    assert sent(16) == pytest.approx(1, rel=0.01)


def test_a_sharded_update_sends_weights_in_half_precision():
    mirrored.mixed_precision.set_global_policy("mixed_bfloat16")
    model = wide(mirrored.Input((2048,)), layers.Dense(2048))
    assert model.plan(16384, "2xnvlink").bytes_sent == pytest.approx((4 + 2) / 2 * model.count_params(), rel=0.01)


def test_unlike_devices_always_reduce(machine, monkeypatch):
    machine(2)
    first, second = mirrored.list_devices("gpu")
    speeds = speeds_of([first, replace(second, model="another card")])
    assert speeds_of([first, second]).alike
    assert not speeds_of([first, replace(second, part=(0, 2))]).alike
    with MirroredStrategy(join_cpus_as(replace(links.uniform("ab", "PCIe"), _speeds=speeds), monkeypatch)):
        model = wide(mirrored.Input((2048,)), layers.Dense(2048))
        assert model.plan(64).bytes_sent == pytest.approx(4 * model.count_params(), rel=0.01)


def test_rows_of_a_product_are_shared_out(monkeypatch):
    force("gathered and sharded", monkeypatch)
    with replicas("cpu", 2):
        model = wide(mirrored.Input((16,)), layers.Dense(8))
        model.train_on_batch(np.ones((6, 16)), np.ones((6, 8)))
    products = [i.outputs[0].shape for i in programs_of(model)[0].instructions if i.op == "matmul"]
    assert products == [(3, 8), (3, 8), (8, 8), (8, 8)]


@pytest.mark.parametrize("form", ["reduced", "sharded"])
def test_a_gradient_sets_off_during_the_backward_pass(form, monkeypatch):
    force(form, monkeypatch)
    monkeypatch.setattr(Costs, "bucket_bytes", 1)
    mirrored.mixed_precision.set_global_policy("mixed_bfloat16")
    with replicas("cpu", 2):
        model = wide(mirrored.Input((4, 4, 64)), *(layers.Conv2D(64, 2, use_bias=False) for _ in range(3)))
        model.train_on_batch(np.ones((2, 4, 4, 64)), np.ones((2, 1, 1, 64)))
    own = [i for i in programs_of(model)[0].instructions if i.stream.replica == 0]
    first, *_, last = (position for position, i in enumerate(own) if i.op == "conv_filter_grad")
    assert sum(i.op == "copy" and i.inputs[0].size >= 8192 for i in own[first:last]) == 2


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_steps_that_fetch_weights_at_either_end_can_take_turns(backend, policy, monkeypatch, rng):
    mirrored.mixed_precision.set_global_policy(policy)
    x, y = rng.normal(size=(8, 5)), rng.normal(size=(8, 3))

    def trained(form):
        force(form, monkeypatch)
        mirrored.utils.set_random_seed(1)
        with replicas(backend, 2):
            model = dense(rng)[0]
            model.compile("adam", "mse")
            for rows in 8, 8, 6, 6, 8, 6:
                monkeypatch.setattr(lower, "hidden_by_updates", lambda _, sizes, __, n=rows: [*sizes] * (n == 6))
                model.train_on_batch(x[:rows], y[:rows])
            return [bool(p.completed) for p in programs_of(model)], [model.predict(x, verbose=0), *model.get_weights()]

    (at_the_end, got), (_, wanted) = trained("sharded"), trained("reduced")
    assert at_the_end == [False, True]
    assert_close(got, wanted, tolerance=0)


def test_only_weights_that_later_updates_hide_are_fetched_at_the_end():
    model = wide(mirrored.Input((512,)), layers.Dense(2048), layers.Dense(8192))
    model.optimizer.build(model.trainable_weights)
    specs = Tensor((16384, 512), "float32"), Tensor((16384, 8192), "float32")
    topology = links.usable(replicas("cpu")._placement, "2xnvlink")
    topology = replace(topology, _speeds=Speeds())
    program = ModelPrograms(model, replicas("cpu")._placement).function("train").program_for(specs, topology)
    sharded = {slot: x.size for slot, (x, _) in program.bound.items() if slot.dtype and slot.number in program.spread}
    assert set(sharded.values()) == {512 * 2048, 2048 * 8192}
    assert [sharded[slot] for slot in program.completed] == [512 * 2048]
