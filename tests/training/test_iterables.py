import itertools
import threading
import time

import numpy as np
import pytest

import mirrored
from mirrored import layers, utils
from mirrored.compiler.program import ARENA
from mirrored.runtime import step_cache
from mirrored.training.loop import predictions
from tests.helpers import replicas
from tests.training.models import ROWS, assert_same_weights, batches_of, classifier, table, trained

X, Y = table()
BATCHES = batches_of(X, Y)


class Dataset(utils.Sequence):
    def __init__(self, **options):
        super().__init__(**options)
        self.events, self.threads = [], set()

    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        time.sleep(0.002 * (index % 2))  # so that workers finish out of order
        self.events.append(index)
        self.threads.add(threading.current_thread())
        return BATCHES[index]

    def on_epoch_begin(self):
        self.events.append("begin")

    def on_epoch_end(self):
        self.events.append("end")


class Loader:
    """Like PyTorch's: batches are lists, and it may refuse to give its length."""

    def __iter__(self):
        return map(list, BATCHES)

    def __len__(self):
        raise TypeError("unknown")


def reusing_its_buffers():
    x, y = np.empty_like(X), np.empty_like(Y)
    for rows, labels in itertools.cycle(BATCHES):
        x[: len(rows)], y[: len(rows)] = rows, labels
        yield x[: len(rows)], y[: len(rows)]


def test_every_iterable_trains_like_the_arrays(backend):
    options = {"epochs": 2, "shuffle": False, "class_weight": {0: 3.0}}
    with replicas(backend, 3):
        wanted = trained(classifier(), X, Y, validation_data=(X, Y), **options)
        for make, steps in [
            (Loader, None),
            (Loader, 7),
            (BATCHES.copy, None),
            (reusing_its_buffers, 7),
            (lambda: Dataset(workers=3), None),
        ]:
            model = trained(
                classifier(), make(), validation_data=make(), steps_per_epoch=steps, validation_steps=steps, **options
            )
            assert_same_weights(model, wanted)
            assert model.history.history == wanted.history.history
            np.testing.assert_array_equal(model.predict(make(), steps=steps, verbose=0), wanted.predict(X, 8, 0))


def test_single_batches_train_and_report_like_fit(backend):
    with replicas(backend, 2):
        model, wanted = classifier(), trained(classifier(), X, Y, shuffle=False, class_weight={0: 3.0})
        for x, y in BATCHES:
            before = model.test_on_batch(x, y, np.where(y == 0, 3.0, 1), return_dict=True)
            assert model.train_on_batch(x, y, class_weight={0: 3.0}) == pytest.approx(list(before.values()))
        assert_same_weights(model, wanted)
        np.testing.assert_array_equal(model.predict_on_batch(X), wanted.predict(X, ROWS, verbose=0))


@pytest.mark.parametrize("steps", [None, 7])
def test_a_dataset_is_shuffled_by_batch_between_its_hooks(steps):
    dataset = Dataset()
    trained(classifier(), dataset, epochs=2, steps_per_epoch=steps)
    first, second = dataset.events[:9], dataset.events[9:]
    assert first != second
    for events in (first, second):
        assert [events[0], *sorted(events[1:-1]), events[-1]] == ["begin", *range(7), "end"]


def test_workers_are_threads_that_end_with_the_fit():
    dataset = Dataset(workers=3)
    trained(classifier(), dataset)
    assert len(dataset.threads - {threading.current_thread()}) > 1
    for thread in dataset.threads:
        thread.join(5)
        assert not thread.is_alive()


def test_a_dataset_with_no_end_needs_steps():
    class Endless(Dataset):
        num_batches = None

    dataset = Endless()
    with pytest.raises(ValueError, match="steps_per_epoch"):
        trained(classifier(), dataset)
    trained(classifier(), dataset, steps_per_epoch=2, epochs=2)
    assert dataset.events == ["begin", 0, 1, "end", "begin", 2, 3, "end"]


def test_a_generator_is_read_no_further_than_needed_and_left_open():
    generator, model = (batch for batch in BATCHES), classifier()
    for steps in (3, 4):
        trained(model, generator, steps_per_epoch=steps)
    assert_same_weights(model, trained(classifier(), X, Y, shuffle=False))
    with pytest.raises(ValueError, match="`x` is empty"):
        trained(model, generator)


@pytest.mark.parametrize(("steps", "epochs"), [(None, [0]), (5, [0, 1])])
def test_running_out_of_batches_stops_with_a_warning(steps, epochs):
    with pytest.warns(UserWarning, match="ran out of batches in epoch 2 of 9"):
        model = trained(classifier(), iter(BATCHES), epochs=9, steps_per_epoch=steps)
    assert (model.history.epoch, int(model.optimizer.iterations)) == (epochs, 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": Loader(), "y": Y}, "`y` and `sample_weight` must be left out"),
        ({"x": Loader(), "validation_split": 0.1}, "Pass `validation_data`"),
        ({"x": iter([BATCHES[0], (X, Y[1:])])}, "In batch 1 of `x`: .* `y` has 49"),
        ({"x": iter([(X, Y, Y, Y)])}, "In batch 0 of `x`: .* 4 parts"),
        ({"x": Loader(), "validation_data": iter([])}, "`validation_data` is empty"),
    ],
)
def test_bad_iterables_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        trained(classifier(), **arguments)


def test_batches_of_many_shapes_keep_few_programs_and_little_memory(backend, rng, monkeypatch):
    monkeypatch.setattr(step_cache, "_LEAST_STEPS", 6)
    monkeypatch.setattr(step_cache, "_MOST_BYTES", 1)
    monkeypatch.setattr(predictions, "_SEGMENT_BYTES", 40)
    stack = [mirrored.Input((None, 3)), layers.Dense(64, "tanh"), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    model = mirrored.Sequential(stack)
    model.compile("sgd", "mse")
    shapes = [(1 + length % 5, length) for length in range(20, 30)] + [(6, length) for length in range(30, 40)]
    batches = [(rng.normal(size=(*shape, 3)), rng.normal(size=shape[0])) for shape in shapes]
    with replicas(backend, 2):
        model.fit(iter(batches), verbose=0)
        got = model.predict(iter(batches[:6]), verbose=0)
    np.testing.assert_allclose(got, np.concatenate([model(x) for x, _ in batches[:6]]), atol=1e-5)
    steps = model._programs.function("train")._steps.values()
    arenas = {id(step.blocks[0, ARENA]): step.blocks[0, ARENA].nbytes for step in steps if step.is_loaded}.values()
    assert len(steps) <= 6
    assert sum(arenas) <= 2 * max(arenas)


def test_each_length_is_compiled_once_however_many_there_are(rng, monkeypatch):
    traced = []

    class Counting(layers.Layer):
        def call(self, x):
            traced.append(x.shape[1])
            return mirrored.ops.mean(x * x, 1)

    model = mirrored.Sequential([mirrored.Input((None, 2)), layers.Dense(64), Counting(), layers.Dense(1)])
    model.compile("sgd", "mse")
    batches = [(rng.normal(size=(4, length, 2)), np.ones(4)) for length in range(1, 50)]
    traced.clear()
    losses = [[model.test_on_batch(*batch) for batch in batches] for _ in range(2)]
    assert (traced, losses[0]) == (list(range(1, 50)), losses[1])
    monkeypatch.setattr(step_cache, "_MOST_BYTES", 1)
    model.test_on_batch(np.ones((4, 50, 2)), np.ones(4))
    with pytest.warns(UserWarning, match="compiled again and again"):
        model.test_on_batch(*batches[0])
