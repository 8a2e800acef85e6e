import random

import numpy as np
import pytest

import mirrored
from mirrored import utils

X, Y = np.arange(10.0)[:, None], np.arange(10)


class Indexable:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return X[index], int(Y[index])


class Uneven(utils.PyDataset):
    num_batches = 3

    def __getitem__(self, index):
        return X[4 * index : 4 * index + 4], Y[4 * index : 4 * index + 4]


def windows(**options):
    return utils.timeseries_dataset_from_array(X[:, 0], Y, 1, **options)


def labels(dataset):
    batches = list(dataset)
    assert all((x[:, 0] == y).all() for x, y in batches)
    return [y.tolist() for _, y in batches]


@pytest.mark.parametrize("dataset", [(X, Y), [X, Y], Indexable(), windows(batch_size=None).map(lambda x, y: (x, y))])
def test_single_samples_are_split_and_then_batched(dataset):
    left, right = utils.split_dataset(dataset, 0.7)
    assert (left.cardinality(), labels(right.batch(2))) == (7, [[7, 8], [9]])
    assert labels(left.batch(3, drop_remainder=True)) == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("dataset", [Uneven(), windows(batch_size=4), windows(batch_size=4).cache()])
def test_batches_stay_batches(dataset):
    left, right = utils.split_dataset(dataset, 5, 0.2)
    assert (labels(left), labels(right)) == ([[0, 1, 2, 3], [4]], [[8, 9]])
    with pytest.raises(ValueError, match="in batches already"):
        left.batch(2)


def test_a_seed_gives_the_order_of_pythons_shuffle():
    order = list(range(10))
    random.Random(3).shuffle(order)
    left, right = utils.split_dataset(Y, right_size=4, shuffle=True, seed=3)
    assert (list(left), list(right)) == (order[:6], order[6:])


def test_the_parts_of_a_shuffled_data_set_never_overlap():
    left, right = utils.split_dataset(windows(shuffle=True, seed=0), 0.5)
    passes = [labels(left)[0] for _ in range(3)]
    assert passes[0] != passes[1]
    assert sorted(passes[0]) != list(range(5))
    assert [sorted(taken + labels(right)[0]) for taken in passes] == [list(range(10))] * 3


def test_fit_learns_the_same_from_a_part_as_from_its_rows():
    def trained(*data, **options):
        utils.set_random_seed(0)
        model = mirrored.Sequential([mirrored.Input((1,)), mirrored.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(*data, epochs=2, verbose=0, shuffle=False, **options)
        return model.predict(X, verbose=0)

    left, _ = utils.split_dataset((X, Y), 7)
    np.testing.assert_allclose(trained(left.batch(3)), trained(X[:7], Y[:7], batch_size=3), atol=1e-5)
    batches = left.shuffle(7, seed=0).batch(7)
    assert labels(batches) != labels(batches)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((X,), "needs `left_size`"),
        ((X, 10), "empty"),
        ((X, 0.01), "empty"),
        ((X, 6, 0.5), "overlap"),
        ((X, None, 1.0), "`right_size` must"),
        (((X, Y[1:]), 2), "one length"),
        (([1, 2, 3], 2), "into an array"),
        ((iter(X), 2), "with a length"),
    ],
)
def test_bad_splits_are_refused(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        utils.split_dataset(*arguments)
