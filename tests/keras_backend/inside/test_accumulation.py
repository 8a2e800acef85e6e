"""Keras's optimizers exchange gradients only when an update is due, and give what their own code gives."""

import keras
import pytest

from keras_mirrored.src import runner
from mirrored import MirroredStrategy
from mirrored.runtime.step import Step
from tests.helpers import replicas
from tests.test_promises import assert_close

AVERAGED = {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2, "weight_decay": 0.1}


def sgd(**options):
    return keras.optimizers.SGD(0.05, 0.5, gradient_accumulation_steps=3, **options)


def trained(strategy, optimizer, x, y):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, "tanh"), keras.layers.Dense(32)])
    model.compile(optimizer, "mse")
    with strategy:
        model.fit(x, y, 8, epochs=2, shuffle=False, verbose=0)
    return [*model.get_weights(), *(variable.numpy() for variable in model.optimizer.variables)]


@pytest.mark.parametrize(
    ("make", "options", "is_quiet"),
    [
        (lambda: sgd(global_clipnorm=0.1, loss_scale_factor=8, **AVERAGED), {}, True),
        (lambda: keras.optimizers.LossScaleOptimizer(sgd()), {}, True),
        (sgd, {"shard_weights": True}, False),
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Muon(gradient_accumulation_steps=3)), {}, False),
    ],
)
def test_gradients_travel_only_when_an_update_is_due(backend, make, options, is_quiet, rng, monkeypatch):
    x, y, sent, run = rng.normal(size=(32, 64)), rng.normal(size=(32, 32)), [], Step.run

    def counting(step):
        sent.append(sum(i.inputs[0].nbytes for i in step.program.instructions if i.op == "copy"))
        run(step)

    with monkeypatch.context() as patch:
        patch.setattr(Step, "run", counting)
        got = trained(MirroredStrategy(replicas(backend, 2).devices, **options), make(), x, y)
    if is_quiet:
        assert [nbytes > 4000 for nbytes in sent] == [False, False, True] * 2 + [False, False]
    monkeypatch.setattr(runner, "accumulates", lambda optimizer: False)
    assert_close(got, trained(replicas("cpu"), make(), x, y))
