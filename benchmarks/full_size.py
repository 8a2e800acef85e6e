"""Eight models of the kinds and sizes that people buy a second GPU for, written once against the Keras API."""

from typing import Any

WORDS, TABLES, TABLE_ROWS = 30_522, 8, 500_000


def conv_bn(k: Any, x: Any, width: int, size: int, stride: int = 1, activation: str | None = "relu") -> Any:
    x = k.layers.Conv2D(width, size, strides=stride, padding="same", use_bias=False)(x)
    x = k.layers.BatchNormalization()(x)
    return k.layers.Activation(activation)(x) if activation else x


def resnet50(k: Any) -> Any:
    L = k.layers
    images = k.Input((224, 224, 3))
    x = L.MaxPooling2D(3, 2, "same")(conv_bn(k, L.Rescaling(1 / 255)(images), 64, 7, 2))
    for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            stride = 1 if block else first_stride
            skip = x if block else conv_bn(k, x, 4 * width, 1, stride, None)
            y = conv_bn(k, conv_bn(k, x, width, 1), width, 3, stride)
            x = L.ReLU()(L.Add()([conv_bn(k, y, 4 * width, 1, 1, None), skip]))
    return k.Model(images, L.Dense(1000)(L.GlobalAveragePooling2D()(x)))


# expansion, width, blocks, stride, kernel size
EFFICIENTNET_STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
)


def efficientnet(k: Any) -> Any:
    """B0: depthwise convolutions, squeeze and excitation, swish. Bound by memory."""
    L = k.layers
    images = k.Input((224, 224, 3))
    x = conv_bn(k, L.Rescaling(1 / 255)(images), 32, 3, 2, "silu")
    for expansion, width, blocks, stride, size in EFFICIENTNET_STAGES:
        for block in range(blocks):
            before = x.shape[-1]
            y = conv_bn(k, x, before * expansion, 1, 1, "silu") if expansion > 1 else x
            y = L.DepthwiseConv2D(size, strides=1 if block else stride, padding="same", use_bias=False)(y)
            y = L.Activation("silu")(L.BatchNormalization()(y))
            gate = L.Conv2D(before // 4, 1, activation="silu")(L.GlobalAveragePooling2D(keepdims=True)(y))
            y = L.Multiply()([y, L.Conv2D(before * expansion, 1, activation="sigmoid")(gate)])
            y = conv_bn(k, y, width, 1, 1, None)
            x = L.Add()([x, y]) if block else y
    return k.Model(images, L.Dense(1000)(L.GlobalAveragePooling2D()(conv_bn(k, x, 1280, 1, 1, "silu"))))


def unet(k: Any) -> Any:
    """GroupNormalization, transposed convolutions, concatenation, and a label for each pixel."""
    L = k.layers

    def twice(x: Any, width: int) -> Any:
        for _ in range(2):
            x = L.Activation("silu")(L.GroupNormalization(8)(L.Conv2D(width, 3, padding="same")(x)))
        return x

    images = k.Input((256, 256, 3))
    x, skips = L.Rescaling(1 / 255)(images), []
    for width in (64, 128, 256, 512):
        skips.append(twice(x, width))
        x = L.MaxPooling2D(2)(skips[-1])
    x = twice(x, 1024)
    for skip in reversed(skips):
        x = twice(L.Concatenate()([L.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x), skip]), skip.shape[-1])
    return k.Model(images, L.Conv2D(21, 1)(x))


def with_positions(k: Any, x: Any) -> Any:
    class Positions(k.layers.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.supports_masking = True

        def build(self, shape: tuple[int, ...]) -> None:
            self.table = self.add_weight(shape=shape[1:], initializer="random_normal")

        def call(self, x: Any) -> Any:
            return x + self.table

    return Positions()(x)


def pre_norm_blocks(k: Any, x: Any, causal: bool) -> Any:
    L = k.layers
    for _ in range(12):
        y = L.LayerNormalization()(x)
        x = L.Add()([x, L.MultiHeadAttention(12, 64)(y, y, use_causal_mask=causal)])
        x = L.Add()([x, L.Dense(768)(L.Dense(3072, activation="gelu")(L.LayerNormalization()(x)))])
    return L.LayerNormalization()(x)


def vit(k: Any) -> Any:
    """B/16, with a mean in place of the class token."""
    L = k.layers
    images = k.Input((224, 224, 3))
    x = L.Reshape((196, 768))(L.Conv2D(768, 16, strides=16)(L.Rescaling(1 / 255)(images)))
    x = pre_norm_blocks(k, with_positions(k, x), causal=False)
    return k.Model(images, L.Dense(1000)(L.GlobalAveragePooling1D()(x)))


def gpt2(k: Any) -> Any:
    """124 M parameters, 1,024 tokens, and 50,257 words in a table that also gives the logits."""
    table = k.layers.Embedding(50_257, 768)

    class Logits(k.layers.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.table = table

        def call(self, x: Any) -> Any:
            return k.ops.matmul(x, k.ops.transpose(self.table.embeddings))

    tokens = k.Input((1024,), dtype="int32")
    return k.Model(tokens, Logits()(pre_norm_blocks(k, with_positions(k, table(tokens)), causal=True)))


def bert(k: Any) -> Any:
    """Base size, as it is fine-tuned: padded rows, and dropout everywhere, in attention too."""
    L = k.layers
    tokens = k.Input((384,), dtype="int32")
    x = with_positions(k, L.Embedding(WORDS, 768, mask_zero=True)(tokens))
    x = L.Dropout(0.1)(L.LayerNormalization()(x))
    for _ in range(12):
        x = L.LayerNormalization()(L.Add()([x, L.Dropout(0.1)(L.MultiHeadAttention(12, 64, dropout=0.1)(x, x))]))
        y = L.Dense(768)(L.Dense(3072, activation="gelu")(x))
        x = L.LayerNormalization()(L.Add()([x, L.Dropout(0.1)(y)]))
    return k.Model(tokens, L.Dense(10)(L.GlobalAveragePooling1D()(x)))


def bilstm(k: Any) -> Any:
    """Two bidirectional layers over 500 steps."""
    L = k.layers
    recurrent = [L.Bidirectional(L.LSTM(256, return_sequences=True)) for _ in range(2)]
    stack = [k.Input((500,), dtype="int32"), L.Embedding(WORDS, 256), *recurrent]
    return k.Sequential([*stack, L.GlobalAveragePooling1D(), L.Dense(10)])


def recommender(k: Any) -> Any:
    """Eight tables of half a million rows, of which a step reads under 2%."""
    L = k.layers
    ids = k.Input((TABLES,), dtype="int32")
    x = L.Concatenate()([L.Embedding(TABLE_ROWS, 64)(ids[:, column]) for column in range(TABLES)])
    for width in (1024, 512, 256):
        x = L.Dense(width, activation="relu")(x)
    return k.Model(ids, L.Dense(10)(x))
