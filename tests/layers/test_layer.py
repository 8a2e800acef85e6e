import numpy as np
import pytest

from mirrored import layers, mixed_precision, ops, regularizers
from mirrored.naming import reset_names


class Block(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = [], {}
        for i in range(2):
            self.first.append(layers.Dense(3, name=f"a{i}"))
            self.second[i] = layers.Dense(3, name=f"b{i}")
        self.dropout = layers.Dropout(0.5)

    def build(self, input_shape):
        self.seen = input_shape
        self.count = self.add_weight((), "zeros", trainable=False, name="count")
        self.gain = self.add_weight((), "ones", name="gain")

    def call(self, x):
        for first, second in zip(self.first, self.second.values(), strict=True):
            x = second(first(x))
        self.add_loss(ops.sum(x))
        return self.dropout(x * self.gain)


def test_names():
    reset_names()
    made = [layers.ReLU(), layers.Conv2D(1, 1), layers.Conv2D(1, 1), layers.MaxPooling2D()]
    assert [layer.name for layer in made] == ["re_lu", "conv2d", "conv2d_1", "max_pooling2d"]


def test_weight_order_and_freezing():
    block = Block(name="block")
    block(layers.Input((3,)))
    assert block.seen == (None, 3)
    assert [w.path for w in block.weights][:6:2] == ["block/gain", "a0/kernel", "b0/kernel"]
    block.trainable = False
    assert not block.trainable_weights
    assert not block.first[1].kernel.trainable
    block.trainable = True
    assert [w.name for w in block.non_trainable_weights] == ["count"]


def test_a_weight_with_trainable_none_is_listed_as_frozen():
    layer = layers.Layer()
    frozen, trained = layer.add_weight((), trainable=None), layer.add_weight(())
    assert list(map(id, layer.weights)) == [id(trained), id(frozen)]


def test_training_reaches_nested_layers_and_losses_are_those_of_the_last_call(rng):
    block, x = Block(), rng.normal(size=(50, 3))
    block(layers.Input((3,)))
    assert block.losses == []
    assert (block(x, training=True).numpy() == 0).any()
    y = block(x).numpy()
    assert (y != 0).all()
    np.testing.assert_allclose([float(loss) for loss in block.losses], [y.sum()], rtol=1e-5)


def test_penalties_are_float32_under_a_mixed_policy(rng):
    dense = layers.Dense(4, kernel_regularizer=regularizers.L2(0.1), dtype="mixed_float16")
    assert dense(rng.normal(size=(2, 3))).dtype == "float16"
    np.testing.assert_allclose(float(dense.losses[0]), 0.1 * np.sum(dense.kernel.numpy() ** 2), rtol=1e-6)


def test_set_weights_changes_all_or_nothing():
    dense = layers.Dense(2)
    dense.build((None, 3))
    before = dense.kernel.numpy()
    with pytest.raises(ValueError, match=r"bias.*\(2,\).*\(3,\)"):
        dense.set_weights([np.zeros((3, 2)), np.zeros(3)])
    np.testing.assert_array_equal(dense.kernel.numpy(), before)


def test_float_tokens_stay_exact_and_are_checked():
    mixed_precision.set_global_policy("mixed_bfloat16")
    embedding = layers.Embedding(1000, 2, name="words")
    np.testing.assert_array_equal(embedding(np.array([[999.0]])), embedding(np.array([[999]])))
    with pytest.raises(ValueError, match=r"'words' got token 1000.*0 to 999"):
        embedding(np.array([[1000]]))


def test_masks_pass_through_and_leave_inputs_alone():
    x = layers.Embedding(5, 2, mask_zero=True)(np.array([[1, 2, 0]]))
    y = layers.Dense(2)(layers.Dropout(0.1)(x))
    assert y.mask.numpy().tolist() == [[True, True, False]]
    pooled = layers.GlobalAveragePooling1D()(y)
    np.testing.assert_allclose(pooled, y.numpy()[:, :2].mean(1), rtol=1e-6)
    assert pooled.mask is None


def test_unknown_sizes():
    images = layers.Input((None, 9, 3))
    assert layers.Conv2D(4, 3, strides=2)(images).shape == (None, None, 4, 4)
    assert layers.Add()([images, layers.Input((5, 9, 3))]).shape == (None, 5, 9, 3)
    assert layers.Reshape((-1, 7))(images).shape == (None, None, 7)
    assert layers.Flatten().compute_output_shape((None, 2, 3)) == (None, 6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: layers.Dense(0), "`units` must be a positive integer"),
        (lambda: layers.Dense(2, lora_rank=4), "does not support `lora_rank=4`"),
        (lambda: layers.Dense(2, activaton="relu"), "no argument `activaton`"),
        (lambda: layers.Conv2D(2, 3, name="c")(np.ones((1, 4, 4))), "'c'.*expected 4 axes"),
        (lambda: layers.Conv2D(2, 5, name="c")(layers.Input((4, 4, 1))), "'c'.*does not fit"),
        (lambda: layers.Dense(2)(layers.Input((None,))), "must be known"),
        (lambda: layers.Add()(np.ones((2, 2))), "list of tensors"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
