"""Fine-tune a ResNet-18 that learned ImageNet to read handwritten digits, with Keras and KerasHub."""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import mirrored

mirrored.set_as_keras_backend()  # before Keras is imported

import keras  # noqa: E402
import keras_hub  # noqa: E402

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=64, help="the side that the digits are enlarged to")
parser.add_argument("--epochs", type=int, default=3)
arguments = parser.parse_args()

keras.utils.set_random_seed(0)
digits = load_digits()
images = np.repeat(digits.images[..., None], 3, axis=-1) / 16
x_train, x_test, y_train, y_test = train_test_split(images, digits.target, test_size=0.2, random_state=0)

model = keras.Sequential(
    [
        keras.Input((8, 8, 3)),
        keras.layers.Resizing(arguments.size, arguments.size),
        keras.layers.Normalization(mean=[0.485, 0.456, 0.406], variance=np.square([0.229, 0.224, 0.225])),  # ImageNet's
        keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k"),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(10, "softmax"),
    ]
)
schedule = keras.optimizers.schedules.CosineDecay(1e-3, arguments.epochs * len(x_train) // 32)
model.compile(keras.optimizers.Adam(schedule), "sparse_categorical_crossentropy", metrics=["accuracy"])

with mirrored.MirroredStrategy():
    model.fit(x_train, y_train, batch_size=32, epochs=arguments.epochs)
    _, accuracy = model.evaluate(x_test, y_test, verbose=0)
print(f"Held-out accuracy: {accuracy:.2%}")
