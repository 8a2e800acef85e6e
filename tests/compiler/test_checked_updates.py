"""The check for NaN holds no second copy of the state, and still stops a bad step."""

import numpy as np
import pytest

from mirrored import Input, MirroredStrategy, Sequential, layers, optimizers
from mirrored.compiler import checked_updates, sharding
from tests.test_promises import assert_close

CASES = {
    "average": (lambda: optimizers.SGD(0.1, use_ema=True), None),
    "accumulation": (lambda: optimizers.SGD(0.1, gradient_accumulation_steps=2), None),
    "centered": (lambda: optimizers.RMSprop(centered=True, epsilon=1e-2), None),
    "clipping": (lambda: optimizers.Adam(clipvalue=1.0), None),
    "penalty": (lambda: optimizers.SGD(0.1), "l2"),
}


def stack(optimizer, regularizer, width, depth):
    dense = (layers.Dense(width, kernel_regularizer=regularizer) for _ in range(depth))
    model = Sequential([Input((width,)), *dense])
    model.compile(optimizer(), "mse")
    return model


@pytest.mark.parametrize(("count", "width"), [(1, 1024), (4, 256)])
@pytest.mark.parametrize("case", CASES)
def test_temporaries_are_those_of_plain_descent(case, count, width):
    with MirroredStrategy(["cpu"] * count, shard_weights=True):
        plain, other = (stack(*each, width, 6).plan(8) for each in [(optimizers.SGD, None), CASES[case]])
    layer = 4 * width * width / count  # clipping holds one gradient twice
    assert other.temporary_bytes - plain.temporary_bytes < 1.1 * layer


@pytest.mark.parametrize("on_cards", [False, True])
@pytest.mark.parametrize("case", ["average", "accumulation"])
def test_only_a_bad_step_is_stopped(case, on_cards, request, monkeypatch, rng):
    monkeypatch.setattr(checked_updates, "_LEAST_BYTES_IF_SHORT", 16)
    monkeypatch.setattr(sharding, "_LEAST_SHARDED_ELEMENTS", 8)  # so that the last replica's part is empty
    x, whole, model = rng.normal(size=(5, 10)), stack(*CASES[case], 10, 2), stack(*CASES[case], 10, 2)
    model.set_weights(whole.get_weights())
    for _ in range(2):
        whole.train_on_batch(x, x)
    if on_cards:
        request.getfixturevalue("machine")(3, computes=True)
    with MirroredStrategy(None if on_cards else ["cpu"] * 3, shard_weights=True):
        for _ in range(2):
            model.train_on_batch(x, x)
        assert_close(model.get_weights(), whole.get_weights())
        slot = next(v for v in model.optimizer.variables if v.shape == (10, 10))
        slot.assign(np.where(np.arange(100).reshape(10, 10) == 70, np.nan, slot))
        with pytest.raises(ValueError, match="NaN or infinit"):
            model.train_on_batch(x, x)
    assert_close(model.get_weights(), whole.get_weights())
