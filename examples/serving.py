"""Train on sequences, export the model to ONNX, and run it with onnxruntime alone, on any batch size and length."""

import numpy as np
import onnxruntime
from sklearn.datasets import load_digits

import mirrored
from mirrored import MirroredStrategy, layers

digits = load_digits()
x, y = digits.images.astype("uint8"), digits.target  # each picture is a sequence of 8 rows
(x_train, x_test), (y_train, y_test) = np.split(x, [1500]), np.split(y, [1500])

mirrored.utils.set_random_seed(0)
with MirroredStrategy():
    rows = mirrored.Input((None, 8), dtype="uint8", name="rows")
    state = layers.GRU(48)(layers.Rescaling(1 / 16)(rows))  # the scaling is exported too
    model = mirrored.Model(rows, layers.Dense(10, "softmax", name="chances")(state))
    model.compile(mirrored.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    model.fit(x_train, y_train, batch_size=64, epochs=8)
model.export("digits.onnx")

# From here on, a server needs only the file and onnxruntime.
session = onnxruntime.InferenceSession("digits.onnx")
print("It takes", *(f"{each.name}: {each.type} {each.shape}" for each in session.get_inputs()))
(chances,) = session.run(["chances"], {"rows": x_test})
print(f"Served accuracy: {np.mean(chances.argmax(1) == y_test):.2%}")

(early,) = session.run(["chances"], {"rows": x_test[:1, :5]})
print(f"After five rows of a {y_test[0]}, the guess is {early.argmax()}.")
print(f"Largest difference from the model: {np.abs(chances - np.asarray(model(x_test))).max():.1e}")
