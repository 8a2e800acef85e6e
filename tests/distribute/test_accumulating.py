"""Steps that only accumulate exchange no gradient, and nobody can tell from the results."""

import numpy as np
import pytest

import mirrored
from mirrored import callbacks, layers, optimizers
from mirrored.runtime.step import Step
from tests.helpers import replicas
from tests.test_promises import assert_close, assert_mirrored, residual, train, transformer


def accumulating(steps=3, **options):
    return optimizers.SGD(0.05, momentum=0.5, gradient_accumulation_steps=steps, **options)


def plain_model(**options):
    mirrored.utils.set_random_seed(1)
    stack = [layers.Dense(64, "tanh", kernel_regularizer="l2"), layers.Dense(32)]
    model = mirrored.Sequential([mirrored.Input((64,)), *stack])
    model.compile(accumulating(**options), "mse")
    return model


@pytest.fixture
def sent(monkeypatch):
    """The bytes that each step copies between replicas."""
    found, run = [], Step.run

    def counting(step):
        found.append(sum(i.inputs[0].nbytes for i in step.program.instructions if i.op == "copy"))
        run(step)

    monkeypatch.setattr(Step, "run", counting)
    return found


@pytest.mark.parametrize("build", [residual, transformer])
def test_accumulation_gives_one_answer(backend, build):
    (one, wanted), (model, got) = (train(build, replicas(*on), accumulating()) for on in (["cpu"], [backend, 4]))
    assert_close([*got, *model.optimizer.variables], [*wanted, *one.optimizer.variables])
    assert_mirrored(model, 4)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_gradients_travel_only_when_an_update_is_due(backend, policy, sent, rng):
    mirrored.mixed_precision.set_global_policy(policy)
    with replicas(backend, 2):
        model = plain_model(global_clipnorm=1)
        model.fit(rng.normal(size=(30, 64)), rng.normal(size=(30, 32)), 8, epochs=2, verbose=0)
    assert [nbytes > model.count_params() for nbytes in sent] == [False, False, True] * 2 + [False, False]


def test_an_overflow_puts_the_update_off(backend, rng):
    mirrored.mixed_precision.set_global_policy("mixed_float16")
    x, y = rng.normal(size=(56, 64)), rng.normal(size=(56, 32))
    y[[8, 23]] = 1e30  # on one replica each, in the second step and the third
    moved = []

    def note(*_):
        moved.append(int(model.optimizer.iterations))

    with replicas(backend, 2):
        model = plain_model()
        model.fit(x, y, 8, shuffle=False, verbose=0, callbacks=callbacks.LambdaCallback(on_train_batch_end=note))
    assert moved == [0, 0, 0, 0, 1, 1, 1]
    assert all(np.isfinite(variable.numpy()).all() for variable in model.optimizer.variables)


def test_a_half_finished_sum_moves_with_the_model(backend, rng, tmp_path):
    x, y = rng.normal(size=(9, 64)), rng.normal(size=(9, 32))  # the last batch is one row, which is not split

    def weights_after(*strategies):
        model = plain_model(steps=4)
        for strategy in strategies:
            with strategy:
                model.fit(x, y, 4, shuffle=False, verbose=0)
                model.train_on_batch(x, y)
                model.train_on_batch(x, y)
            model.save(tmp_path / "m.h5")
            model = mirrored.load_model(tmp_path / "m.h5")
        return model.get_weights()

    moved = weights_after(replicas(backend, 2), replicas(backend, 3), replicas("cpu"))
    assert_close(moved, weights_after(*[replicas("cpu")] * 3))


def test_a_resume_in_the_middle_of_a_sum_repeats_bit_for_bit(backend, rng, tmp_path):
    x, y = rng.normal(size=(24, 64)), rng.normal(size=(24, 32))

    def crash(epoch, logs):
        if epoch == 1:
            raise RuntimeError("crash")

    def fitted(*more):
        with replicas(backend, 3):
            model = plain_model(steps=5)
            model.fit(x, y, 8, epochs=4, verbose=0, callbacks=list(more))
        return model.get_weights()

    with pytest.raises(RuntimeError, match="crash"):
        fitted(callbacks.BackupAndRestore(tmp_path), callbacks.LambdaCallback(on_epoch_begin=crash))
    assert_close(fitted(callbacks.BackupAndRestore(tmp_path)), fitted(), tolerance=0)
