"""Other threads use a model while it trains."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mirrored
from mirrored import layers
from tests.helpers import replicas
from tests.training.models import assert_same_weights, classifier, table, trained

X, Y = table()


@pytest.fixture(autouse=True)
def _switch_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def meanwhile(main, other):
    """The result of `main()`, and those of calling `other` again and again beside it."""
    done = threading.Event()

    def repeat():
        results = [other()]
        while not done.is_set():
            results.append(other())
        return results

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(repeat)
        try:
            result = main()
        finally:
            done.set()
        return result, job.result()


def wide():
    """Wide enough for its update to be sharded."""
    mirrored.utils.set_random_seed(3)
    inner = mirrored.Sequential([mirrored.Input((4,)), layers.Dense(600, "tanh"), layers.Dense(600, "tanh")])
    model = mirrored.Sequential([mirrored.Input((4,)), inner, layers.Dense(1)])
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.get_weights()[0],
        lambda model: model.layers[0].weights[2].numpy()[0].copy(),
        lambda model: model.layers[0].predict_on_batch(X[:2]),
        lambda model: model.predict_on_batch(X[:2]),
    ],
    ids=["get_weights", "one weight", "inner model", "same model"],
)
def test_readers_do_not_change_what_fit_learns(backend, use):
    def train(model):
        with replicas(backend, 2):
            return trained(model, X[:48], Y[:48], epochs=4, shuffle=False)

    wanted, model = train(wide()), wide()
    _, seen = meanwhile(lambda: train(model), lambda: use(model))
    assert_same_weights(model, wanted)
    assert np.isfinite(seen).all()


def test_get_weights_gives_those_of_one_step(backend):
    class Counting(mirrored.Model):
        def __init__(self):
            super().__init__()
            self.counts = [self.add_weight((), "zeros", trainable=False) for _ in range(30)]

        def train_step(self, data):
            return {"loss": sum(count.assign_add(1) for count in self.counts)}

    model = Counting()
    model.compile()
    with replicas(backend, 2):
        _, seen = meanwhile(lambda: trained(model, X, batch_size=2, epochs=8), model.get_weights)
    assert all(len(set(map(float, weights))) == 1 for weights in seen)


class Asking(mirrored.utils.PyDataset):
    num_batches = 6

    def __init__(self, ask):
        super().__init__(workers=2)
        self.ask = ask

    def __getitem__(self, index):
        self.ask()
        return X[index::6], Y[index::6]


@pytest.mark.parametrize("ask", [lambda model: model.predict_on_batch(X), lambda model: model.predict(X, verbose=0)])
def test_a_data_sets_workers_may_predict(backend, ask):
    with replicas(backend, 2):
        wanted, model = trained(classifier(), Asking(lambda: None), epochs=2), classifier()
        assert_same_weights(trained(model, Asking(lambda: ask(model)), epochs=2), wanted)


def test_a_worker_that_would_wait_for_ever_raises():
    model = classifier()
    with pytest.raises(RuntimeError, match="worker called `test_on_batch`"):
        trained(model, Asking(lambda: model.test_on_batch(X, Y)))
    other = classifier()
    trained(model, Asking(lambda: other.test_on_batch(X, Y)))
