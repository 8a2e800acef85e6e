"""Users' scripts. Each of `ALIKE` takes a strategy, and must return under any what it does on one device."""

import contextlib
import gc
import os
import random
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest

import mirrored
from mirrored import callbacks, layers, ops, optimizers, utils
from mirrored.backends.numpy import backend as numpy_backend
from mirrored.backends.numpy import worker_calls
from mirrored.devices.device import CPU
from mirrored.devices.memory import budget_of
from mirrored.distribute import sharing
from mirrored.runtime.step import Step
from tests.cluster.jobs import rank
from tests.compiler.orders import run_straight

ALIKE = {}


def alike(script):
    ALIKE[script.__name__] = script
    return script


def data(rows=50):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 6)).astype("float32"), rng.integers(3, size=rows)


def classifier(width=8, optimizer=None):
    hidden = [layers.Dense(width, "tanh"), layers.BatchNormalization(), layers.Dropout(0.25)]
    model = mirrored.Sequential([mirrored.Input((6,)), *hidden, layers.Dense(3, "softmax")])
    model.compile(optimizer or optimizers.SGD(0.05, 0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def is_chief(strategy):
    return getattr(strategy, "is_chief", True)


def is_last(strategy):
    return getattr(strategy, "rank", 0) == strategy.num_replicas_in_sync - 1


@alike
def uneven_and_empty_shards(strategy):
    """Batches of 7, then one of 2 rows in training and one of a single row in validation."""
    x, y = data(66)
    with strategy.scope():
        model = classifier()
    history = model.fit(x[:51], y[:51], 7, 3, verbose=0, validation_data=(x[51:], y[51:]), class_weight={1: 2.0})
    return model.get_weights(), history.history, model.evaluate(x, y, 32, verbose=0), model.predict(x, 32, verbose=0)


@alike
def model_from_outside_the_scope(strategy):
    model, (x, y) = classifier(), data(33)
    with strategy:
        model.fit(x, y, 16, 2, verbose=0)
        losses = [model.train_on_batch(x[:rows], y[:rows]) for rows in (5, 2, 1)]
        return model.get_weights(), losses, model.test_on_batch(x, y), model.predict_on_batch(x[:2])


@alike
def own_loop(strategy):
    """The model is built by the first call. Results feed the next one, and the last batch has one row."""
    (x, y), optimizer, scale = data(17), optimizers.SGD(0.05, 0.9), 1.0
    model = mirrored.Sequential([layers.Dense(8, "tanh"), layers.Dropout(0.25), layers.Dense(3, "softmax")])
    squash = mirrored.function(ops.tanh)

    @mirrored.function(whole=["scale", "shift"])
    def step(x, y, scale, shift):
        with mirrored.GradientTape() as tape:
            outputs = model(x * scale + shift, training=True)
            loss = ops.mean(mirrored.losses.sparse_categorical_crossentropy(y, outputs))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return outputs, loss

    with strategy:
        shift = np.full(6, 0.5 + getattr(strategy, "rank", 0))  # the chief's counts
        for rows in (slice(0, 7), slice(7, 14), slice(14, 16), slice(16, 17)):
            outputs, scale = step(squash(x[rows]), y[rows], scale, shift)
        with pytest.raises(ValueError, match="Label 3"):
            float(step(x[:7], y[:7] * 0 + 3, scale, shift)[1])
    return model.get_weights(), np.asarray(outputs), float(scale)


class Contrastive(mirrored.Model):
    """Built by its first step. Its loss mixes the rows, and its logs take their maximum."""

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(4)

    def call(self, x):
        z = self.dense(x)
        self.add_loss(ops.mean(ops.logsumexp(ops.matmul(z, ops.transpose(z)), axis=0)) + ops.max(z))
        return z


@alike
def rows_that_mix(strategy):
    x, _ = data(23)
    with strategy:
        model = Contrastive()
        model.compile(optimizers.SGD(0.01, gradient_accumulation_steps=2, global_clipnorm=1.0), "mse")
        return model.fit(x, x[:, :4], 7, 2, verbose=0).history, model.get_weights()


class Pondering(mirrored.Model):
    """It reads a row as a sequence, and then refines the result for as long as any worker's rows need."""

    def __init__(self):
        super().__init__()
        self.reader, self.refiner = layers.GRU(4), layers.Dense(4, "tanh")

    def call(self, x):
        h = self.reader(x[..., None])
        return ops.while_loop(lambda h: ops.max(h) > 0.2, lambda h: self.refiner(h) / 2, h, maximum_iterations=3)


@alike
def loops_that_depend_on_all_rows(strategy):
    x, _ = data(10)
    with strategy:
        model = Pondering()
        model.compile("sgd", "mse")
        return model.fit(x, x[:, :4], 5, 2, verbose=0).history, model.get_weights()


@alike
def gathered_operands(strategy):
    rng = np.random.default_rng(0)
    x, y = rng.integers(20_000, size=(12, 3)), rng.normal(size=(12, 2))
    with strategy:
        stack = [layers.Embedding(20_000, 16), layers.Flatten(), layers.Dense(2)]
        model = mirrored.Sequential([mirrored.Input((3,), dtype="int32"), *stack])
        model.compile("sgd", "mse")
        assert strategy.num_replicas_in_sync == 1 or model.plan(5).bytes_sent < 20_000
        model.fit(x, y, 5, 2, verbose=0)
        return model.get_weights()


class Shuffling(utils.PyDataset):
    def __init__(self):
        super().__init__(workers=2)
        (self.x, self.y), self.order = data(26), np.arange(26)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[8 * index :][:8]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)  # noqa: NPY002


@alike
def ready_made_batches(strategy):
    x, y = data()

    def batches():
        yield from ((x[start : start + 8], y[start : start + 8]) for start in range(0, 50, 8))

    with strategy:
        model = classifier()
        history = model.fit(Shuffling(), epochs=2, verbose=0, validation_data=Shuffling()).history
        model.fit(batches(), epochs=2, steps_per_epoch=3, verbose=0)
        model.fit(iter([(x[:1], (y[:1] + rank()) % 3)]), verbose=0)  # a single row is the chief's
        return model.get_weights(), history, model.predict((x for x, _ in batches()), verbose=0)


@alike
def an_hdf5_file(strategy):
    x, y = data()
    with strategy, h5py.File(f"data-{os.getpid()}.h5", "w") as file:
        model = classifier()
        model.fit(file.create_dataset("x", data=x, chunks=(4, 6)), y, 8, 2, verbose=0)
    return model.get_weights()


@alike
def decisions_of_one_worker(strategy):
    def slow_down(batch, logs):
        if batch == 1:
            model.optimizer.learning_rate = 0.5 * float(model.optimizer.learning_rate)

    def stop(batch, logs):
        model.stop_training = int(model.optimizer.iterations) == 9

    with strategy:
        model, seen = classifier(), []
        hooks = [callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: seen.append(batch))]
        hooks += [callbacks.LambdaCallback(on_train_batch_begin=slow_down, on_train_batch_end=stop)] * is_last(strategy)
        model.fit(*data(), 8, 5, verbose=0, callbacks=hooks)
        plateau = callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, mode="max")
        early = callbacks.EarlyStopping("loss", patience=2, mode="max", min_delta=9, restore_best_weights=True)
        history = model.fit(*data(), 8, 9, verbose=0, callbacks=[plateau, early] if is_chief(strategy) else [])
    return model.get_weights(), seen, history.epoch, float(model.optimizer.learning_rate)


@alike
def the_chief_alone(strategy):
    x, y = data()
    with strategy:
        model = classifier()
    model.fit(x, y, 8, verbose=0)
    if is_chief(strategy):
        with mirrored.MirroredStrategy(strategy.devices[:1]):
            model.fit(x, y, 8, verbose=0, shuffle=False)
            model.save_weights("alone.weights.h5")
            model.load_weights("alone.weights.h5")
    model.fit(x, y, 8, verbose=0)
    return model.get_weights()


@alike
def bad_data(strategy):
    x, y = data()
    with strategy, warnings.catch_warnings(action="ignore"):
        model = classifier()
        assert "label" in failure(lambda: model.fit(x, np.where(np.arange(50) == 23, 7, y), 8, verbose=0)).lower()
        x[30] = np.nan
        hooks = [
            callbacks.TerminateOnNaN(),
            callbacks.LambdaCallback(on_batch_end=lambda _, logs: rank() or dict(logs)),
        ]
        return model.fit(x, y, 8, 3, verbose=0, callbacks=hooks, shuffle=False).epoch, model.get_weights()


class Slow(layers.Dense):
    def get_config(self):
        time.sleep(0.1)  # in the middle of a save
        return super().get_config()


@alike
def files(strategy):
    x, y = data()
    with strategy:
        model = mirrored.Sequential([mirrored.Input((6,)), Slow(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
    own = Path(f"worker-{rank()}")
    own.mkdir()
    hooks = [callbacks.ModelCheckpoint(own / "best/{epoch}.keras", "loss", verbose=1), callbacks.CSVLogger(own / "log")]
    hooks += [callbacks.TensorBoard(own / "board"), *[callbacks.Timeline(own / "trace.json")] * is_chief(strategy)]
    model.summary()
    model.fit(x, y, 8, 2, verbose=2, callbacks=hooks)
    model.save_weights(own / "last.weights.h5")
    model.save("all.keras")
    first = mirrored.load_model("all.keras", {"Slow": Slow})
    model.fit(x, y, 8, verbose=0)
    if is_chief(strategy):
        model.save("all.keras")
    second = mirrored.load_model("all.keras", {"Slow": Slow})
    if is_last(strategy):
        mirrored.load_model("all.keras", {"Slow": Slow})
    first.evaluate(x, y, verbose=2)  # in no scope
    with strategy:
        return first.get_weights(), second.get_weights(), second.evaluate(x, y, verbose=0)


def options(make):
    """Results that depend on the number of replicas, but not on their being processes."""
    x, y = data(23)
    utils.set_random_seed(rank())
    with make(sync_batch_norm=False):
        model = classifier()
        model.fit(x, y, 7, 2, verbose=0)
    results = {"apart": model.get_weights()}
    for dtype in None, "bfloat16", "float16":
        utils.set_random_seed(rank())
        with make(gradient_dtype=dtype):
            model = classifier(512)
            model.train_on_batch(*data(2048))
            results[dtype] = model.get_weights()[0]
    return results


def arrays(strategy):
    given = np.arange(6).reshape(2, 3).T * (strategy.rank + 1)
    return {
        "sums": [strategy.all_reduce([given.astype(dtype)])[0] for dtype in ("float32", "float16", "int16")],
        "on the device": mirrored.device("cpu").put(strategy.all_reduce([strategy.devices[0].put(given)])[0]),
        "number": strategy.all_reduce([strategy.rank + 0.5])[0],
        "copy": strategy.broadcast(given if strategy.is_chief else None)[0],
        "names": (strategy.rank, strategy.num_workers, strategy.num_replicas_in_sync, strategy.is_chief),
    }


def failure(call):
    try:
        call()
    except (ValueError, RuntimeError) as error:
        return str(error)
    return ""


def disagreements(strategy):
    """The error of each, and whether any step ran in spite of it."""
    (x, y), odd = data(), is_last(strategy)
    with strategy:
        model, wider, other_rate = classifier(), classifier(8 + odd), classifier()
        other_rate.layers[2].rate = 0.5 if odd else 0.25
        calls = {
            "the model": lambda: wider.fit(x, y, verbose=0),
            "the model:": lambda: other_rate.fit(x, y, verbose=0),
            "the number of rows": lambda: model.fit(x[odd:], y[odd:], verbose=0),
            "`batch_size`": lambda: model.fit(x, y, 8 + odd, verbose=0),
            "`epochs`": lambda: model.fit(x, y, epochs=1 + odd, verbose=0),
            "the next batch": lambda: model.fit(iter([(x[odd:], y[odd:])]), verbose=0),
            "none left": lambda: model.predict(iter([x] * (1 + odd)), verbose=0),
            "out of step": lambda: (model.evaluate if odd else model.fit)(x, y, verbose=0),
            "the array": lambda: strategy.all_reduce([np.zeros(1 + odd)]),
            "list of 1 array": lambda: strategy.all_reduce([x] * (1 + odd)),
        }
        errors = {cause: failure(call) for cause, call in calls.items()}
    return errors, [int(each.optimizer.iterations) for each in (model, wider, other_rate)]


def rows_read(strategy):
    from mirrored.training.data.arrays import Field

    read, locate, (x, y) = [], Field.locate, data(48)
    Field.locate = lambda field, rows: (read.extend(rows if field.name == "x" else ()), locate(field, rows))[1]
    with strategy, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        classifier().fit(x + rank(), y, 12, verbose=0, epochs=2)
    Field.locate = locate
    return read, [str(warning.message) for warning in caught]


def separate_fits(strategy):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = classifier()
        model.evaluate(*data(), verbose=0)
        model.fit(*data(), verbose=0)
        with strategy.devices[0]:
            model.fit(*data(), verbose=0)
    return [(warning.filename, "separate copy" in str(warning.message)) for warning in caught]


def sharded(make, folder="."):
    """The chief saves, reads and backs up by itself. One worker drops the model while the chief still needs it."""
    strategy, seen, x = make(shard_weights=True, recompute=True), [], np.random.default_rng(0).integers(0, 300, (21, 2))
    peek = callbacks.LambdaCallback(on_train_batch_end=lambda *_: seen.append(model.layers[2].kernel.numpy().sum()))
    utils.set_random_seed(0)
    with strategy:
        stack = [
            layers.Embedding(300, 64),
            layers.Flatten(),
            layers.Dense(70, "tanh"),
            layers.Dense(70),
            layers.Dense(2),
        ]
        model = mirrored.Sequential([mirrored.Input((2,), dtype="int32"), *stack])
        model.compile(optimizers.SGD(0.1, 0.9, global_clipnorm=1.0, gradient_accumulation_steps=2, use_ema=True), "mse")
        hooks = [callbacks.BackupAndRestore(f"{folder}/shards", save_freq=2), *[peek] * is_chief(strategy)]
        model.fit(x, x / 300, 5, 2, verbose=0, callbacks=hooks, validation_split=0.2)
        model.save(f"{folder}/sharded.keras")
        model.fit(x, x / 300, 5, verbose=0)  # which ends with one row
        loaded = mirrored.load_model(f"{folder}/sharded.keras").predict(x, verbose=0)
        is_sharded = model.plan(5).shards_weights
    if not is_chief(strategy):
        del model, stack, hooks, peek
        gc.collect()
        return is_sharded, None
    return is_sharded, [seen, loaded, model.get_weights(), [each.numpy() for each in model.optimizer.variables]]


def accumulating(make, folder="."):
    """A reader and an assignment on one worker alone, a batch of one row, and a crash in mid-cycle."""
    strategy, sent, seen, run = make(), [], [], Step.run
    x, y = np.random.default_rng(0).normal(size=(2, 43, 64)).astype("float32")

    def counting(step):
        sums = (i for i in step.program.instructions if i.op in ("all_reduce", "reduce_scatter"))
        sent.append(sum(i.attrs["bytes_sent"] for i in sums))
        run(step)

    def crash(epoch, logs):
        if epoch == 1:
            raise ZeroDivisionError

    def meddle(batch, logs):
        seen.append(model.optimizer.variables[-1].numpy())
        if batch == 3:
            model.layers[0].bias.assign(model.layers[0].bias * 2)

    def new_model():
        utils.set_random_seed(0)
        model = mirrored.Sequential([mirrored.Input((64,)), layers.Dense(64, "tanh"), layers.Dense(64)])
        model.compile(optimizers.SGD(0.1, 0.9, gradient_accumulation_steps=3), "mse")
        return model

    with strategy:
        model, resumed, backup = new_model(), new_model(), callbacks.BackupAndRestore(f"{folder}/sums")
        with mock.patch.object(Step, "run", counting):
            model.fit(x[:40], y[:40], 10, 2, shuffle=False, verbose=0)
        hooks = [backup, callbacks.LambdaCallback(on_epoch_begin=crash)]
        with pytest.raises(ZeroDivisionError):
            new_model().fit(x[:40], y[:40], 10, 2, shuffle=False, verbose=0, callbacks=hooks)
        resumed.fit(x[:40], y[:40], 10, 2, shuffle=False, verbose=0, callbacks=[backup])
        np.testing.assert_equal(resumed.get_weights(), model.get_weights())
        hooks = [callbacks.LambdaCallback(on_train_batch_end=meddle)] * is_last(strategy)
        model.fit(x, y, 6, 2, shuffle=False, verbose=0, callbacks=hooks)
    return [nbytes > 4000 for nbytes in sent], [
        seen,
        model.get_weights(),
        [v.numpy() for v in model.optimizer.variables],
    ]


def accumulating_workers():
    make = partial(mirrored.MultiWorkerMirroredStrategy, timeout=30)
    runs = [accumulating(partial(make, shard_weights=shards)) for shards in ("auto", True)]
    return *runs, outgrowing(make([CPU], shard_weights=True))


def new_weights():
    """One is alike on all workers and one is not. Returns whether each is still lazy once shared, and its sum."""
    strategy = mirrored.MultiWorkerMirroredStrategy(timeout=100)
    own = mirrored.initializers.RandomUniform(seed=strategy.rank)
    storages = [mirrored.Variable(start, (512, 512)).storage for start in (mirrored.initializers.HeNormal(), own)]
    sharing.share(strategy._group, storages, {0: [0, 1]})
    return [bool(storage.deferred) for storage in storages], [storage.get().sum() for storage in storages]


def loaded_weights():
    """For each way to load: the share of the variables that the host holds as the next step starts, and its loss."""
    strategy, (x, y) = mirrored.MultiWorkerMirroredStrategy(shard_weights=True), np.ones((2, 6, 128))
    held, losses, run = [], [], Step.run

    def new_model():
        model = mirrored.Sequential([mirrored.Input((128,)), *(layers.Dense(128, "tanh") for _ in range(3))])
        model.compile("adam", "mse")
        return model

    def measuring(step):
        in_ram = sum(each._value.nbytes for each in step.state if isinstance(each._value, np.ndarray))
        held.append(in_ram / sum(4 * np.prod(each.shape) for each in step.state))
        run(step)

    with strategy:
        model = new_model()
        model.save("old.keras")
        model.train_on_batch(x, y)
        model.save("new.keras")
        wanted = model.train_on_batch(x, y)
        for chiefs, others in ("new", "new"), ("new", None), ("new", "old"):
            if name := chiefs if strategy.is_chief else others:
                model.load_weights(f"{name}.keras")
            with mock.patch.object(Step, "run", measuring):
                losses.append(model.train_on_batch(x, y))
    return max(held), [loss == wanted for loss in losses]


def outgrowing(strategy):
    """A large batch in mid-cycle leaves no room for whole sums. Returns the variables' bytes, and the weights."""
    utils.set_random_seed(0)
    (x, y), held = np.random.default_rng(0).normal(size=(2, 600, 128)), []
    with strategy:
        model = mirrored.Sequential([mirrored.Input((128,)), *(layers.Dense(128, "tanh") for _ in range(8))])
        model.compile(optimizers.SGD(0.1, gradient_accumulation_steps=3), "mse")
        if strategy.num_replicas_in_sync > 1:
            gc.collect()
            mirrored.set_memory_limit(budget_of(CPU).used + model.plan(600).bytes_per_device - 50_000, [CPU])
        for rows in 6, 600, 6, 600:
            model.train_on_batch(x[:rows], y[:rows])
            held.append(model.plan(rows).variable_bytes)
        return held, model.get_weights()


def in_any_order():
    """The weights after sharded and recomputed steps, as usual and with each worker's streams in a random order."""

    def shuffled(program, blocks, transport, bind):
        def blocking(instruction, *memory):
            if not instruction.primitive.is_collective:
                return bind(instruction, *memory)
            return lambda: transport.wait(worker_calls._starter(instruction, *memory, transport)(), "in a step")

        return [partial(run_straight, program, blocks, random.Random(rank()).choice, blocking)]

    def weights():
        utils.set_random_seed(0)
        with mirrored.MultiWorkerMirroredStrategy(["cpu"], shard_weights=True, recompute=True, timeout=100):
            model = mirrored.Sequential([mirrored.Input((70,)), *(layers.Dense(70, "gelu") for _ in range(5))])
            model.compile(optimizers.SGD(gradient_accumulation_steps=2), "mse")
            model.fit(*np.random.default_rng(0).normal(size=(2, 400, 70)), 200, verbose=0)
            return model.get_weights()

    usual = weights()
    with mock.patch.object(numpy_backend, "worker_calls", shuffled):
        return usual, weights()


def sharded_workers():
    return (
        *sharded(partial(mirrored.MultiWorkerMirroredStrategy, timeout=100)),
        new_weights(),
        in_any_order(),
        loaded_weights(),
    )


def everything():
    """One job for them all, since starting one takes longer than most of them."""
    warnings.filterwarnings("error", "The driver would not capture")
    strategy, results = mirrored.MultiWorkerMirroredStrategy(timeout=100), {}
    for script in [*ALIKE.values(), arrays, disagreements, rows_read, separate_fits]:
        print(f"{time.strftime('%X')} {strategy}: {script.__name__}", file=sys.stderr)
        utils.set_random_seed(rank())
        with Path(f"printed-{rank()}").open("a") as file, contextlib.redirect_stdout(file):
            results[script.__name__] = script(strategy)
        yield results
    yield results | {"options": options(mirrored.MultiWorkerMirroredStrategy)}


def command_line(*arguments):
    from mirrored.commands import main

    return main(arguments)
