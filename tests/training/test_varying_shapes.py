"""Batches of many lengths. After the first few, steps share their tail, and must give the very same bits."""

import numpy as np
import pytest

import mirrored
from mirrored import layers, ops, optimizers
from mirrored.compiler.check import check
from mirrored.devices import links
from mirrored.runtime import varying
from tests.fake_driver.libraries import Candidate
from tests.helpers import replicas

LENGTHS = [5, 9, 16, 9, 1]


@pytest.fixture(autouse=True)
def _one_usual_shape(monkeypatch):
    monkeypatch.setattr(varying, "_USUAL_SHAPES", 1)


class CountingAdam(optimizers.Adam):
    traced = []  # noqa: RUF012

    def _update(self, gradients, weights):
        self.traced.append(len(weights))
        super()._update(gradients, weights)


def batches(lengths=LENGTHS):
    rng = np.random.default_rng(0)
    return [(rng.integers(0, 6, (4, length), dtype="int32"), rng.integers(0, 3, 4)) for length in lengths]


def projecting(x):
    return layers.Dense(4)(x)


def attending(x):
    return layers.Add()([x, layers.MultiHeadAttention(2, 8, dropout=0.1)(y := layers.LayerNormalization()(x), y)])


def normalizing(x):
    return layers.Dropout(0.2)(layers.BatchNormalization()(layers.Conv1D(8, 3, padding="same")(x)))


def sharing(x):
    shared = layers.Dense(16, "tanh", kernel_regularizer="l2", kernel_constraint="max_norm")
    return shared(shared(x))


def text_model(block=attending, optimizer="adam", masked=False, cls=mirrored.Model):
    mirrored.utils.set_random_seed(0)
    tokens = mirrored.Input((None,), dtype="int32")
    x = block(layers.Embedding(6, 16, mask_zero=masked)(tokens))
    model = cls(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x) if x.ndim == 3 else x))
    model.compile(optimizer, mirrored.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model


def assert_as_in_one_piece(monkeypatch, backend, build, shares_tail=True):
    def trained():
        with replicas(backend):
            history = (model := build()).fit(batches(), epochs=2, verbose=0).history
        return model, [*model.get_weights(), *model.optimizer.variables, *history.values()]

    model, found = trained()
    function = model._programs.function("train")
    assert bool(function._tails._kept and function._tails.suit(function.placement)) == shares_tail
    for step in function._steps.values():
        check(step.program, links.usable(function.placement))
    monkeypatch.setattr(varying, "_USUAL_SHAPES", len(LENGTHS))
    for got, wanted in zip(found, trained()[1], strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("block", "optimizer", "masked", "policy"),
    [
        (attending, lambda: optimizers.AdamW(global_clipnorm=0.1), True, "mixed_float16"),
        (attending, lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 9)), False, "float32"),
        (normalizing, lambda: optimizers.RMSprop(use_ema=True), False, "mixed_float16"),
        (lambda x: layers.GRU(4)(x), optimizers.SGD, True, "float32"),
    ],
)
def test_a_shared_tail_gives_the_same_bits(monkeypatch, backend, block, optimizer, masked, policy):
    mirrored.mixed_precision.set_global_policy(policy)
    assert_as_in_one_piece(monkeypatch, backend, lambda: text_model(block, optimizer(), masked))


class ReadsNewWeights(mirrored.Model):
    def train_step(self, data):
        return super().train_step(data) | {"norm": ops.sum(self.weights[0] ** 2)}


class ClipsByLength(mirrored.Model):
    def train_step(self, data):
        self.optimizer.clipvalue = 1e-4 * data[0].shape[1]
        return super().train_step(data)


def test_an_optimizer_that_changes_with_the_length_gets_a_tail_for_each(monkeypatch):
    assert_as_in_one_piece(monkeypatch, "cpu", lambda: text_model(projecting, "sgd", cls=ClipsByLength))


@pytest.mark.parametrize(
    "build",
    [
        lambda: text_model(projecting, "sgd", cls=ReadsNewWeights),
        lambda: text_model(projecting, optimizers.SGD(gradient_accumulation_steps=2)),
        lambda: text_model(sharing, "sgd"),
    ],
)
def test_other_steps_are_compiled_in_one_piece(monkeypatch, build):
    assert_as_in_one_piece(monkeypatch, "cpu", build, shares_tail=False)


def test_the_update_is_traced_only_for_the_first_shapes():
    CountingAdam.traced.clear()
    text_model(projecting, CountingAdam()).fit(batches(range(2, 7)), epochs=2, verbose=0)
    assert len(CountingAdam.traced) == varying._USUAL_SHAPES + 1


@pytest.mark.parametrize("fault", ["label", "overflow"])
def test_a_bad_batch_of_a_new_length_changes_nothing(backend, fault):
    with replicas(backend):
        model = text_model(normalizing, "sgd")
        model.fit([(x, y, np.ones(4)) for x, y in batches()], verbose=0)
        (x, y), before = batches([11])[0], model.get_weights()
        with pytest.raises(ValueError, match="range|outside" if fault == "label" else "NaN or infinite"):
            model.train_on_batch(x, y + 3 * (fault == "label"), np.full(4, 1.0 if fault == "label" else 3e38))
    for got, wanted in zip(model.get_weights(), before, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_growing_lengths_load_once_and_few_are_timed(machine, monkeypatch):
    from mirrored.backends.cuda import executable, tuning

    machine(1)
    mirrored.config.set_autotune(True)
    timed, loaded, fastest, start = [], [], tuning._fastest, executable.Executable.__init__
    monkeypatch.setattr(tuning, "_fastest", lambda trials: timed.append(len(loaded)) or fastest(trials))
    monkeypatch.setattr(executable.Executable, "__init__", lambda *a: loaded.append(a[1]) or start(*a))
    model, data = text_model(projecting, "sgd"), batches(range(20, 29))
    model.fit(data, epochs=2, verbose=0)
    assert len(loaded) == len(data)
    assert sorted(set(timed)) == [1, 7]  # 26 is over a quarter more than 20


def test_a_kernel_that_is_wrong_at_only_one_length_is_skipped(machine):
    record = machine(1)
    record.cublas.offers = lambda _, each: [Candidate(is_wrong=4 * 22 in each.outputs[0].shape), Candidate()]
    model = text_model(projecting, "sgd")
    model.fit(batches([20, 21]), verbose=0)
    assert (0, 1) not in record.cublas.ran
    model.fit(batches([22]), verbose=0)
    assert (0, 1) in record.cublas.ran


def own_loop(weight, update):
    optimizer = optimizers.SGD(0.5)

    @mirrored.function
    def step(x):
        with mirrored.GradientTape() as tape:
            loss = ops.sum(x * weight)
        update(x, lambda: optimizer.apply(tape.gradient(loss, [weight]), [weight]))
        return loss

    return step


def test_a_compiled_function_still_refuses_an_update_that_is_not_finite():
    step = own_loop(weight := mirrored.Variable(np.zeros(2, "float32")), lambda x, apply: apply())
    for length in (2, 3, 4):
        step(np.ones((2, length, 2), "float32"))
    with pytest.raises(ValueError, match="NaN or infinite"):
        step(np.full((2, 5, 2), 3e38, "float32"))
    np.testing.assert_array_equal(weight, [-9, -9])


def test_an_update_in_an_unrolled_branch_stays_conditional():
    def update(x, apply):
        seen = []
        ops.scan(lambda total, row: (seen.append(row) or total, None), 0.0, x)  # which has the step unrolled
        ops.cond(ops.sum(seen[0]) > 0, lambda: apply() or 0, lambda: 0)

    step = own_loop(weight := mirrored.Variable(np.zeros(2, "float32")), update)
    for length, sign in (2, 1), (3, -1), (4, 1):
        step(np.full((2, length, 2), sign, "float32"))
    np.testing.assert_array_equal(weight, [-6, -6])
