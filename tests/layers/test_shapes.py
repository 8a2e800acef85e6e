"""A size of None stands for any size."""

import numpy as np
import pytest

import mirrored
from mirrored import Input, Sequential, ops
from mirrored import layers as L


class Calls(L.Layer):
    def __init__(self, *parts):
        super().__init__()
        self.parts = parts

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


@pytest.mark.parametrize(
    ("make", "length", "expected"),
    [
        (lambda: L.Cropping1D(300), 2000, 1400),
        (lambda: L.Cropping1D(50_000), 100_002, 2),
        (lambda: L.Conv1D(3, 1001), 2000, 1000),
        (lambda: L.Conv1D(3, 3, dilation_rate=4096), 9000, 808),
        (lambda: L.MaxPooling1D(1000), 3000, 3),
        (lambda: L.AveragePooling1D(2000, padding="same"), 5000, 3),
        (lambda: Calls(L.Conv1D(3, 9), L.Cropping1D(700)), 2000, 592),
        (lambda: Sequential([Input((None, 3)), L.Cropping1D(5000)]), 10_003, 3),
        (lambda: lambda x: x[:, :5], 3, 3),
        (lambda: lambda x: x[:, -5:], 3, 3),
        (lambda: lambda x: x[:, 1000:], 1004, 4),
        (lambda: lambda x: x[:, ::1000], 2500, 3),
        (lambda: L.Lambda(lambda x: x[:, 2:7]), 4, 2),
        (lambda: Calls(L.Conv1D(3, 9), lambda x: x[:, :50]), 12, 4),
        (lambda: lambda x: ops.split(x, 17, axis=1)[0], 34, 2),
        (lambda: L.Lambda(lambda x: ops.mean(ops.reshape(x, (len(x), -1, 1000, 3)), axis=2)), 2000, 2),
    ],
)
def test_an_unknown_length_stays_unknown(make, length, expected):
    x = Input((None, 3))
    y = make()(x)
    assert y.shape == (None, None, 3)
    assert mirrored.Model(x, y)(np.ones((2, length, 3))).shape == (2, expected, 3)


def test_sizes_that_do_not_depend_on_it_are_known():
    x = Input((None, 3))
    assert x[:, 1000].shape == (None, 3)
    assert x[:, -1:].shape == L.GlobalMaxPooling1D(keepdims=True)(x).shape == (None, 1, 3)
    assert ops.top_k(ops.swapaxes(x, 1, 2), 5)[0].shape == (None, 3, 5)
    assert L.Resizing(4, 5)(Input((None, None, 3))).shape == (None, 4, 5, 3)


def test_an_unknown_batch_size():
    x = Input((3,))
    assert x[:5].shape == ops.split(x, 2)[0].shape == (None, 3)
    assert x[20].shape == ops.mean(x, axis=0).shape == (3,)


def test_inputs_of_different_unknown_lengths():
    join = L.Lambda(lambda xs: ops.repeat(xs[0], 2, axis=1) + xs[1])
    assert join([Input((None, 3)), Input((None, 3))]).shape == (None, None, 3)


def test_an_inner_layer_is_built_for_none():
    class Notes(L.Identity):
        def build(self, input_shape):
            self.seen = input_shape

    notes, stack = Notes(), Sequential([L.Dense(480), L.GlobalMaxPooling1D(), L.Dense(2)])
    Calls(notes, stack)(Input((None, 3)))
    assert notes.seen == stack.input_shape == (None, None, 3)


def test_a_real_mistake_ends_the_search_before_a_loop_gets_long():
    lengths = []

    def stepwise(x):
        lengths.append(x.shape[1])
        return sum(x[:, step] for step in range(0, x.shape[1], 16)) @ np.ones((4, 4))

    with pytest.raises(ValueError, match="inner sizes"):
        L.Lambda(stepwise)(Input((None, 3)))
    assert max(lengths) < 1_000_000


def test_shapes_may_be_arrays():
    x = Input(np.array([6, 2]))
    y = L.Permute(np.array([2, 1, 3]))(L.Reshape(np.array([3, 4, 1]))(x))
    y = L.ZeroPadding2D(np.array([1, 0]))(L.Conv2D(1, np.array([2, 3]))(y))
    assert (x.shape, y.shape) == ((None, 6, 2), (None, 5, 1, 1))
    assert mirrored.models.model_from_json(mirrored.Model(x, y).to_json()).output_shape == y.shape
