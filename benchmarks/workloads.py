"""The benchmark models, written once against the Keras API, with their data. The largest are in `full_size.py`.

Every builder takes the library as `k`, so the same lines run on `keras` and on `mirrored`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import full_size
import numpy as np

CLASSES = 10
VOCABULARY = 20_000
POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")


def convnet(k: Any) -> Any:
    """35 thousand parameters: a step is bound by launches and the host."""
    L = k.layers
    return k.Sequential(
        [
            k.Input((28, 28, 1)),
            L.Conv2D(32, 3, activation="relu"),
            L.MaxPooling2D(2),
            L.Conv2D(64, 3, activation="relu"),
            L.MaxPooling2D(2),
            L.Flatten(),
            L.Dropout(0.5),
            L.Dense(CLASSES),
        ]
    )


def oversized(k: Any) -> Any:
    """44,843,194 parameters on small images: much gradient to exchange, little work to hide it."""
    L = k.layers
    stack = [k.Input((28, 28, 1))]
    for size, widths in ((3, (4, 8, 16, 32, 64)), (2, (128, 256, 512, 1024, 2048))):
        for width in widths:
            stack += [L.Conv2D(width, size, activation="relu"), L.BatchNormalization()]
        stack += [L.MaxPooling2D(2), L.BatchNormalization()]
    stack += [L.Flatten(), L.Dense(4096, activation="relu"), L.BatchNormalization(), L.Dense(CLASSES)]
    return k.Sequential(stack)


def mlp(k: Any) -> Any:
    """Wide dense layers: bound by the tensor cores."""
    hidden = [k.layers.Dense(4096, activation="relu") for _ in range(4)]
    return k.Sequential([k.Input((784,)), *hidden, k.layers.Dense(CLASSES)])


def resnet18(k: Any) -> Any:
    """ResNet-18 for 32x32 images: convolutions and batch normalization."""
    L = k.layers

    def conv_bn(x: Any, width: int, size: int, stride: int = 1) -> Any:
        x = L.Conv2D(width, size, strides=stride, padding="same", use_bias=False)(x)
        return L.BatchNormalization()(x)

    images = k.Input((32, 32, 3))
    x = L.ReLU()(conv_bn(images, 64, 3))
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = 1 if width == x.shape[-1] else 2
        skip = x if stride == 1 else conv_bn(x, width, 1, stride)
        y = conv_bn(L.ReLU()(conv_bn(x, width, 3, stride)), width, 3)
        x = L.ReLU()(L.Add()([y, skip]))
    return k.Model(images, L.Dense(CLASSES)(L.GlobalAveragePooling2D()(x)))


def transformer(k: Any) -> Any:
    """Four pre-norm encoder blocks over 256 tokens: attention and layer normalization."""
    L = k.layers
    tokens = k.Input((256,), dtype="int32")
    x = L.Embedding(VOCABULARY, 512)(tokens)
    for _ in range(4):
        y = L.LayerNormalization()(x)
        x = L.Add()([x, L.MultiHeadAttention(8, 64)(y, y)])
        y = L.Dense(2048, activation="gelu")(L.LayerNormalization()(x))
        x = L.Add()([x, L.Dense(512)(y)])
    return k.Model(tokens, L.Dense(CLASSES)(L.GlobalAveragePooling1D()(x)))


def unet3d(k: Any) -> Any:
    """A 3-D U-Net that labels each voxel of 64x64x64 volumes: large activations, and few weights."""
    L = k.layers

    def block(x: Any, width: int) -> Any:
        for _ in range(2):
            x = L.ReLU()(L.BatchNormalization()(L.Conv3D(width, 3, padding="same", use_bias=False)(x)))
        return x

    x = volumes = k.Input((64, 64, 64, 1))
    skips = []
    for width in (32, 64, 128):
        skips.append(block(x, width))
        x = L.MaxPooling3D(2)(skips[-1])
    x = block(x, 256)
    for skip in reversed(skips):
        x = block(L.Concatenate()([L.Conv3DTranspose(skip.shape[-1], 2, 2)(x), skip]), skip.shape[-1])
    return k.Model(volumes, L.Conv3D(CLASSES, 1)(x))


class Workload(NamedTuple):
    """Samples are float32 unless `dtype` says otherwise; integers lie below `values`."""

    build: Callable[[Any], Any]
    sample_shape: tuple[int, ...]
    batch_size: int
    steps: int
    dtype: str = "float32"
    values: int = 256
    padded: bool = False  # rows end in zeros, after a quarter to all of their length
    label_shape: tuple[int, ...] = ()
    classes: int = CLASSES
    learning_rate: float = 1e-3


SMALL = {
    "convnet": Workload(convnet, (28, 28, 1), 128, 468),
    "oversized": Workload(oversized, (28, 28, 1), 256, 234),
    "mlp": Workload(mlp, (784,), 4096, 100),
    "resnet18": Workload(resnet18, (32, 32, 3), 512, 97),
    "transformer": Workload(transformer, (256,), 64, 100, "int32", VOCABULARY),
}
FULL_SIZE = {
    "resnet50": Workload(full_size.resnet50, (224, 224, 3), 128, 25, "uint8", classes=1000, learning_rate=1e-4),
    "efficientnet": Workload(full_size.efficientnet, (224, 224, 3), 128, 25, "uint8", classes=1000, learning_rate=1e-4),
    "unet": Workload(
        full_size.unet, (256, 256, 3), 16, 25, "uint8", label_shape=(256, 256), classes=21, learning_rate=1e-4
    ),
    "vit": Workload(full_size.vit, (224, 224, 3), 64, 25, "uint8", classes=1000, learning_rate=1e-4),
    "gpt2": Workload(
        full_size.gpt2, (1024,), 8, 25, "int32", 50_257, label_shape=(1024,), classes=50_257, learning_rate=1e-4
    ),
    "bert": Workload(full_size.bert, (384,), 32, 25, "int32", full_size.WORDS, padded=True, learning_rate=1e-5),
    "bilstm": Workload(full_size.bilstm, (500,), 64, 25, "int32", full_size.WORDS),
    "recommender": Workload(full_size.recommender, (full_size.TABLES,), 8192, 100, "int32", full_size.TABLE_ROWS),
}
SETS = {"small": SMALL, "full_size": FULL_SIZE}
WORKLOADS = SMALL | FULL_SIZE | {"unet3d": Workload(unet3d, (64, 64, 64, 1), 8, 50, label_shape=(64, 64, 64))}


def random_data(name: str, samples: int) -> tuple[np.ndarray, np.ndarray]:
    rng, workload = np.random.default_rng(0), WORKLOADS[name]
    shape = (samples, *workload.sample_shape)
    if workload.dtype == "float32":
        x = rng.random(shape, dtype=np.float32)
    else:
        x = rng.integers(workload.padded, workload.values, shape, dtype=workload.dtype)
    if workload.padded:
        x *= np.arange(shape[1]) < rng.integers(shape[1] // 4, shape[1] + 1, (samples, 1))
    return x, rng.integers(0, workload.classes, (samples, *workload.label_shape), dtype=np.int32)


def compiled_model(k: Any, name: str) -> Any:
    model, loss = WORKLOADS[name].build(k), k.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(k.optimizers.Adam(WORKLOADS[name].learning_rate), loss)
    return model
