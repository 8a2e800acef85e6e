"""Models with steps of their own, written as for Keras, are mirrored like any other."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mirrored as keras
from mirrored import layers, ops
from tests.helpers import replicas


def network(width, *stack):
    return keras.Sequential([keras.Input((width,)), *stack])


class Sampling(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seed_generator = keras.random.SeedGenerator(1337)

    def call(self, inputs):
        mean, log_variance = inputs
        noise = keras.random.normal(ops.shape(mean), dtype=mean.dtype, seed=self.seed_generator)
        return mean + ops.exp(0.5 * log_variance) * noise


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        inputs = keras.Input((6,))
        hidden = layers.Dense(8, "tanh")(inputs)
        mean, log_variance = layers.Dense(2)(hidden), layers.Dense(2)(hidden)
        self.encoder = keras.Model(inputs, [mean, log_variance, Sampling()([mean, log_variance])])
        self.decoder = network(2, layers.Dense(8, "tanh"), layers.Dense(6, "sigmoid"))
        self.loss_tracker, self.kl_tracker = keras.metrics.Mean("loss"), keras.metrics.Mean("kl_loss")
        self.compile(optimizer=keras.optimizers.SGD(0.1, momentum=0.5))

    @property
    def metrics(self):
        return [self.loss_tracker, self.kl_tracker]

    def total_loss(self, data):
        mean, log_variance, z = self.encoder(data)
        kl = ops.mean(ops.sum(-0.5 * (1 + log_variance - ops.square(mean) - ops.exp(log_variance)), axis=1))
        loss = 6 * ops.mean(keras.losses.binary_crossentropy(data, self.decoder(z))) + kl
        self.loss_tracker.update_state(loss)
        self.kl_tracker.update_state(kl)
        return loss

    def train_step(self, data):
        with keras.GradientTape() as tape:
            loss = self.total_loss(data)
        self.optimizer.apply_gradients(
            zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights, strict=True)
        )
        return {metric.name: metric.result() for metric in self.metrics}

    def test_step(self, data):
        self.total_loss(data)
        return {metric.name: metric.result() for metric in self.metrics}


class GAN(keras.Model):
    def __init__(self, loss_factor=1.0, **options):
        super().__init__()
        self.discriminator = network(6, layers.Dense(8, "tanh"), layers.Dropout(0.2), layers.Dense(1))
        self.generator = network(3, layers.Dense(8), layers.BatchNormalization(), layers.Dense(6, "sigmoid"))
        self.seed_generator = keras.random.SeedGenerator(1337)
        self.d_loss, self.g_loss = keras.metrics.Mean("d_loss"), keras.metrics.Mean("g_loss")
        self.loss_factor = loss_factor
        rate = 0.1 / loss_factor
        self.compile(keras.optimizers.SGD(rate, 0.5), keras.optimizers.SGD(rate), **options)

    def compile(self, d_optimizer, g_optimizer, **options):
        super().compile(**options)
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer
        self.loss_fn = keras.losses.BinaryCrossentropy(from_logits=True)

    def fakes(self, count):
        return self.generator(keras.random.normal((count, 3), seed=self.seed_generator), training=True)

    def train_step(self, real):
        count = ops.shape(real)[0]
        mixed = ops.concatenate([self.fakes(count), real], axis=0)
        labels = ops.concatenate([ops.ones((count, 1)), ops.zeros((count, 1))], axis=0)
        labels += 0.05 * keras.random.uniform(ops.shape(labels), seed=self.seed_generator)
        with keras.GradientTape() as tape:
            d_loss = self.loss_fn(labels, self.discriminator(mixed, training=True))
            scaled = self.d_optimizer.scale_loss(d_loss * self.loss_factor)
        weights = self.discriminator.trainable_weights
        self.d_optimizer.apply(tape.gradient(scaled, weights), weights)

        with keras.GradientTape() as tape:
            g_loss = self.loss_fn(ops.zeros((count, 1)), self.discriminator(self.fakes(count)))
            scaled = self.g_optimizer.scale_loss(g_loss * self.loss_factor)
        weights = self.generator.trainable_weights
        self.g_optimizer.apply(tape.gradient(scaled, weights), weights)
        return {"d_loss": self.d_loss(d_loss), "g_loss": self.g_loss(g_loss)}


class Contrastive(keras.Model):
    """Its loss compares every row of the batch with every other."""

    def __init__(self):
        super().__init__()
        self.tower = network(6, layers.Dense(4, "tanh"))
        self.compile(keras.optimizers.SGD(0.1))

    def call(self, x):
        return self.tower(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        scores = ops.matmul(y_pred, ops.transpose(self.tower(x * x)))
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)(ops.arange(ops.shape(x)[0]), scores)


def train(kind, backend, count, policy="float32", **options):
    """Twenty steps, with a short batch in each epoch. Gives the logs, and how far each weight has moved."""
    keras.utils.set_random_seed(3)
    keras.mixed_precision.set_global_policy(policy)
    x = np.random.default_rng(0).random((29, 6), "float32")
    model = kind(**options)
    before = model.get_weights()
    with replicas(backend, count):
        logs = model.fit(x, batch_size=8, epochs=5, verbose=0, validation_data=None if kind is GAN else x[:8]).history
    return logs, np.concatenate([(new - old).ravel() for new, old in zip(model.get_weights(), before, strict=True)])


def distance(moved, expected):
    return np.linalg.norm(moved - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("kind", [VAE, GAN, Contrastive])
def test_one_answer_on_any_number_of_replicas(backend, kind):
    (logs, moved), (mirrored_logs, mirrored_moved) = train(kind, backend, 1), train(kind, backend, 3)
    assert np.abs(moved).max() > 0.01
    assert_allclose(mirrored_moved, moved, atol=1e-5)
    assert list(logs) == list(mirrored_logs)
    assert_allclose(list(mirrored_logs.values()), list(logs.values()), atol=1e-5)


@pytest.mark.parametrize("kind", [VAE, GAN])
def test_half_precision_follows_float32(backend, kind):
    assert distance(train(kind, backend, 3, "mixed_float16")[1], train(kind, "cpu", 1)[1]) < 0.03


def test_each_optimizer_of_a_gan_scales_its_loss():
    _, expected = train(GAN, "cpu", 1)
    _, scaled = train(GAN, "cpu", 1, "mixed_float16", loss_factor=2.0**-20)
    _, unscaled = train(GAN, "cpu", 1, "mixed_float16", loss_factor=2.0**-20, auto_scale_loss=False)
    assert distance(scaled, expected) < 0.03 < 0.3 < distance(unscaled, expected)
