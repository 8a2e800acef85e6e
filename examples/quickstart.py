"""Learn to read handwritten digits, on every GPU that there is, or else on the CPU."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import mirrored
from mirrored import MirroredStrategy, layers

digits = load_digits()  # 1,797 images of 8x8 pixels that come with scikit-learn
x_train, x_test, y_train, y_test = train_test_split(
    digits.images[..., None] / 16, digits.target, test_size=0.2, stratify=digits.target, random_state=0
)

mirrored.utils.set_random_seed(0)
with MirroredStrategy():
    model = mirrored.Sequential(
        [
            mirrored.Input((8, 8, 1)),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.BatchNormalization(momentum=0.9),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(2),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x_train, y_train, batch_size=32, epochs=15)

loss, accuracy = model.evaluate(x_test, y_test, verbose=0)
print(f"Held-out accuracy: {accuracy:.2%}")
