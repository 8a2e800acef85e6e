"""3-D windows against their definitions, written as loops over the cells of the window."""

import numpy as np
import pytest

from mirrored import GradientTape, ops
from mirrored.graph import convolution
from mirrored.graph.convolution import conv, conv_filter_grad, conv_input_grad
from mirrored.graph.tensor import constant
from mirrored.graph.window import Window
from tests.helpers import compiled, program_of


def cells(x, window, fill=0.0):
    """For each cell of the window, what it covers at every position."""
    padded = np.pad(x, [(0, 0), *zip(window.before, window.after, strict=True), (0, 0)], constant_values=fill)
    for cell in np.ndindex(window.size):
        axes = zip(cell, window.dilation, window.strides, window.result, strict=True)
        spans = [slice(at * gap, at * gap + (count - 1) * step + 1, step) for at, gap, step, count in axes]
        yield cell, padded[:, *spans]


def convolved(x, filters, window, groups):
    total = 0
    for cell, covered in cells(x, window):
        grouped, weights = covered.reshape(*covered.shape[:4], groups, -1), filters[:, *cell]
        total += np.einsum("...gi,goi->...go", grouped, weights.reshape(groups, -1, weights.shape[-1]))
    return total.reshape(*total.shape[:4], -1)


def random_window(rng, dilated=True):
    while True:
        image, size, strides, dilation = (tuple(rng.integers(1, top, 3).tolist()) for top in (8, 5, 5, 4))
        try:
            return Window.over(image, size, strides, rng.choice(["valid", "same"]), dilation if dilated else None)
        except ValueError:
            continue


@pytest.mark.parametrize("unfolded", [1, 1 << 17], ids=["by planes", "at once"])
def test_convolutions_and_their_adjoints(rng, unfolded, monkeypatch):
    monkeypatch.setattr(convolution, "_PATCH_ELEMENTS", unfolded)
    for _ in range(150):
        window, groups = random_window(rng), int(rng.integers(1, 3))
        x, filters = rng.normal(size=(2, *window.image, 2 * groups)), rng.normal(size=(3 * groups, *window.size, 2))
        y = convolved(x, filters, window, groups)
        dy = rng.normal(size=y.shape)
        a, w, g = (constant(array, "float64") for array in (x, filters, dy))
        np.testing.assert_allclose(conv(a, w, window, groups), y, atol=1e-12, strict=True)
        dx, dw = conv_input_grad(g, w, window, groups), conv_filter_grad(a, g, window, groups)
        np.testing.assert_allclose([np.vdot(dx, x), np.vdot(dw, filters)], np.vdot(dy, y), atol=1e-10)


def test_pools(rng):
    for _ in range(40):
        window = random_window(rng, dilated=False)
        x, how = rng.normal(size=(2, *window.image, 3)).astype("float32"), (window.size, window.strides, window.padding)
        covered = [values for _, values in cells(x, window, np.nan)]
        np.testing.assert_array_equal(ops.max_pool(x, *how), np.nanmax(covered, 0))
        np.testing.assert_allclose(ops.average_pool(x, *how), np.nanmean(covered, 0), atol=1e-6)


KERNEL = np.random.default_rng(0).normal(size=(3, 2, 3, 4, 4)).astype("float32") / 8


def down_and_up(x):
    kernel = ops.sum(x) * 0 + KERNEL
    with GradientTape() as tape:
        y = ops.average_pool(ops.conv(x, kernel, padding="same"), 2, 1, "same")
        y = ops.max_pool(ops.conv_transpose(ops.conv(y, kernel, 2, "same"), kernel, 2), 2)
        loss = ops.mean(y * y)
    return y, *tape.gradient(loss, [x, kernel])


@pytest.mark.parametrize("count", [2, 4])
def test_replicas_split_the_batch_of_volumes(backend, count, rng):
    x = rng.normal(size=(3, 5, 4, 5, 4)).astype("float32")
    for got, wanted in zip(
        compiled(down_and_up, x, backend=backend, count=count), compiled(down_and_up, x), strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-6)
    convolutions = [i for i in program_of(down_and_up, x, count=3).instructions if i.op in ("conv", "conv_filter_grad")]
    assert max(i.inputs[0].shape[0] for i in convolutions) == 1


def test_volumes_run_through_the_cuda_back_end(machine, rng):
    x = rng.normal(size=(3, 5, 4, 5, 4)).astype("float32")
    record = machine(2, computes=True)
    for got, wanted in zip(compiled(down_and_up, x, backend="gpu", count=2), compiled(down_and_up, x), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-6)
    assert {"conv", "conv_input_grad", "conv_filter_grad"} <= set(record.library_calls)
