"""Try several learning rates at once, with one model on each GPU, or else on two CPU workers."""

from sklearn.datasets import load_digits

import mirrored
from mirrored import experiments, layers

RATES = (1e-1, 1e-2, 1e-3, 1e-4)


def train(x, y, rate):
    """This runs in a worker, which sees only its own card."""
    mirrored.utils.set_random_seed(0)
    model = mirrored.Sequential([mirrored.Input((64,)), layers.Dense(128, "relu"), layers.Dense(10, "softmax")])
    model.compile(mirrored.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(x, y, batch_size=64, epochs=5, validation_split=0.2)
    return history.history["val_accuracy"][-1], model


digits = load_digits()
x, y = experiments.share((digits.data.astype("float32") / 16, digits.target))  # one copy for all the workers

with experiments.Pool(None if mirrored.list_devices("gpu") else ["cpu"] * 2) as pool:
    jobs = {rate: pool.submit(train, x, y, rate) for rate in RATES}
print(pool.timeline())

best = max(RATES, key=lambda rate: jobs[rate].result()[0])
accuracy, model = jobs[best].result()
print(f"Best rate: {best:g}, with a validation accuracy of {accuracy:.2%} from {model.count_params():,} weights")
