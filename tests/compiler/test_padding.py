"""Products with odd sizes are padded where that pays, and give the same results."""

import numpy as np
import pytest

import mirrored
from mirrored import GradientTape, MirroredStrategy, layers, ops
from mirrored.compiler import padding
from mirrored.devices import links
from mirrored.training.compiled import ModelPrograms
from mirrored.training.planning import batch_specs
from tests.helpers import compiled


def products(model, rows):
    placement = MirroredStrategy(["cpu"])._placement
    function = ModelPrograms(model, placement).function("train")
    program = function.program_for(batch_specs(model, rows), links.usable(placement, "1xpcie4"))
    return program, [i for i in program.instructions if i.op == "matmul"]


def language_model(words):
    mirrored.mixed_precision.set_global_policy("mixed_float16")
    model = mirrored.Sequential([mirrored.Input((512, 768)), layers.Dense(768), layers.Dense(words)])
    model.compile("sgd", mirrored.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def test_the_logits_of_an_odd_vocabulary_get_aligned_rows_with_no_copy():
    (odd, found), (even, _) = (products(language_model(words), 8) for words in (50_257, 50_264))
    assert all(x.shape[-1] % 8 == 0 for i in found for x in (*i.inputs, *i.outputs))

    def large_writes(program):
        return sum(y.size >= 8 * 512 * 50_257 for i in program.instructions for y in i.outputs)

    assert large_writes(odd) == large_writes(even)


def test_a_small_product_is_left_alone():
    assert any(i.outputs[0].shape[-1] == 10 for i in products(language_model(10), 8)[1])


def test_a_thin_product_of_a_large_operand_is_padded():
    assert all(x.shape[-1] % 8 == 0 for i in products(language_model(10), 64)[1] for x in (*i.inputs, *i.outputs))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("cards", ["fake", pytest.param("real", marks=pytest.mark.gpu)])
def test_padded_products_give_the_same_results(cards, count, rng, monkeypatch, request):
    w, bias = (mirrored.Variable(rng.integers(-2, 3, shape), dtype="float16") for shape in [(5, 11), (11,)])

    def body(x):
        with GradientTape() as tape:
            y = ops.relu(x @ w + bias)
            z = ops.matmul(y, ops.swapaxes(y, 1, 2)) / 64
        return [y, z, x[:, 0] @ x[:, 1].T, *tape.gradient(z, [x, w, bias])]

    x = rng.integers(-1, 2, (7, 3, 5)).astype("float16")  # so that no sum is rounded
    expected, decided = compiled(body, x), []
    monkeypatch.setattr(padding, "_is_worth_padding", lambda *_: decided.append(1) or True)
    if cards == "fake":
        request.getfixturevalue("machine")(3, computes=True)
    for found, wanted in zip(compiled(body, x, backend="gpu", count=count), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
    assert len(decided) >= 5
