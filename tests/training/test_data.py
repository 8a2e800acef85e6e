import gc
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest

import mirrored
from mirrored import layers
from mirrored.backends import backend_for
from mirrored.devices.memory import budget_of
from mirrored.training.data import array_feed, stored
from mirrored.training.data.arrays import Data
from tests.helpers import replicas
from tests.training.models import ROWS, assert_same_weights, classifier, regressor, table, trained

X, Y = table()


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w", userblock_size=512) as file:
        yield file


def mapped(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def test_every_container_trains_to_the_weights_of_a_float32_array(backend, file, tmp_path):
    index = range(107, 107 - ROWS, -1)
    mixed = pd.DataFrame(X, index=index).astype({0: "Int64", 1: "Float32", 2: "category", 3: object})
    kinds = [
        *((X.astype(dtype), Y.astype(dtype)) for dtype in ("float16", ">i2", "uint64", "longdouble", object)),
        (np.repeat(X[::-1], 2, axis=1)[::-1, ::2], Y[:, None]),
        (list(X), list(Y)),
        (tuple(map(tuple, X.tolist())), tuple(Y.tolist())),
        (mixed, pd.Series(Y, index=index, dtype="UInt8")),
        (pd.Series(list(X)), pd.DataFrame({"label": Y})),
        (mapped(X, tmp_path / "x.npy"), mapped(Y, tmp_path / "y.npy")),
        (file.create_dataset("x", data=X.astype(">f8")), file.create_dataset("y", data=Y)),
        (
            file.create_dataset("xz", data=X, chunks=(7, 2), compression="gzip"),
            file.create_dataset("yz", data=Y, chunks=(9,)),
        ),
        (OnlyDLPack(X), OnlyDLPack(Y)),
        ((X,), [Y]),
    ]
    options = {"epochs": 2, "validation_split": 0.2, "class_weight": {1: 2.0}}
    with replicas(backend, 2):
        wanted = trained(classifier(), X, Y, **options)
        for x, y in kinds:
            model = trained(classifier(), x, y, **options)
            assert_same_weights(model, wanted)
            assert model.history.history == wanted.history.history


def test_sparse_matrices_train_like_dense_ones():
    sparse = pytest.importorskip("scipy.sparse")
    got, wanted = (trained(classifier(), x, Y, validation_split=0.2) for x in (sparse.coo_array(X), X))
    assert_same_weights(got, wanted)
    assert got.history.history == wanted.history.history


@pytest.mark.gpu
def test_arrays_on_a_gpu_train_alike():
    cupy = pytest.importorskip("cupy")
    with replicas("gpu", 2):
        wanted = trained(classifier(), X, Y)
        for wrap in (cupy.asarray, lambda array: OnlyDLPack(cupy.asarray(array))):
            assert_same_weights(trained(classifier(), wrap(X), wrap(Y)), wanted)


def test_dicts_mix_containers_and_sample_weights_may_be_none(file, rng):
    def fitted(x, sample_weight):
        mirrored.utils.set_random_seed(0)
        inputs = {name: mirrored.Input((2,), name=name) for name in "ab"}
        joined = layers.Concatenate()(list(inputs.values()))
        model = mirrored.Model(inputs, [layers.Dense(1, name=name)(joined) for name in "pq"])
        model.compile("sgd", "mse")
        return trained(model, x, [Y, -Y], sample_weight=sample_weight)

    weights = rng.uniform(size=ROWS)
    wanted = fitted({"a": X[:, :2], "b": X[:, 2:]}, [np.ones(ROWS), weights])
    x = {"b": pd.DataFrame(X[:, 2:]), "a": file.create_dataset("a", data=X[:, :2], compression="lzf")}
    for sample_weight in ([None, weights], {"p": None, "q": weights}):
        assert_same_weights(fitted(x, sample_weight), wanted)


def with_column(values):
    return pd.DataFrame(X, columns=list("abcd")).assign(c=values)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (with_column(["1"] * ROWS), "Column 'c' of `x` must hold real numbers"),
        (with_column(pd.Categorical(["red"] * ROWS)), "Column 'c' of `x` must hold real numbers"),
        (with_column(pd.date_range("2020", periods=ROWS, tz="UTC")), "Column 'c' of `x` .* dates"),
        (with_column(pd.array([1, 2, None] + [0] * 47, "Int64")), "Column 'c' of `x` has a missing value in row 2"),
        ([[0, 0, 0, 0]] * 49 + [[0, None, 0, 0]], "`x` has a missing value in row 49"),
        (np.ma.masked_equal(np.arange(200).reshape(ROWS, 4), 13), "`x` has a missing value in row 3"),
        ([[0, 0, 0, 0]] * 49 + [[0]], "`x` must have rows of one shape.*pad_sequences"),
        (X.astype(complex), "complex"),
        ({"a": X, "b": X[1:]}, r"`x\['b'\]` has 49"),
        ([], "`x` has 0; `y` has 50"),
        ("data.csv", "must be an array"),
    ],
)
def test_bad_data_are_named(x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trained(classifier(), x, Y)


def test_the_wrong_kind_of_label_names_the_right_loss(backend):
    model = classifier()
    with replicas(backend):
        with pytest.raises(ValueError, match="use 'categorical_crossentropy'"):
            trained(model, X, np.eye(3)[Y])
        model.compile("sgd", "categorical_crossentropy")
        with pytest.raises(ValueError, match="use 'sparse_categorical_crossentropy'"):
            trained(model, X, Y)


def test_flat_targets_never_broadcast(backend):
    with replicas(backend, 2):
        assert_same_weights(trained(regressor(), X, Y), trained(regressor(), X, Y[:, None]))


@pytest.mark.parametrize("room", [2**30, 2**15])
def test_a_shuffled_pass_reads_each_chunk_once_and_mixes_a_sorted_file(file, monkeypatch, room):
    monkeypatch.setattr(stored, "room_on_host", lambda: room)
    monkeypatch.setattr(stored, "_LEAST_BLOCK_BYTES", 1)
    monkeypatch.setattr(array_feed, "CHUNK_BYTES", 1)
    read, reads = stored.Hdf5Rows.read, []
    monkeypatch.setattr(stored.Hdf5Rows, "read", lambda self, rows: (reads.append(1), read(self, rows))[1])
    values = np.arange(9999)
    x = file.create_dataset("x", data=np.tile(values[:, None], 4), chunks=(10, 4), compression="gzip")
    data = Data.of(x, file.create_dataset("y", data=-values, chunks=(5,)))
    seen = []
    for batch in array_feed.ArrayFeed(data, 100, backend_for(replicas("cpu", 2).devices), reused=False).batches(seed=0):
        rows, labels = data.take(batch.rows)
        np.testing.assert_array_equal(rows[:, 3], batch.rows)
        np.testing.assert_array_equal(labels, -batch.rows)
        seen.append(batch.rows)
    np.testing.assert_array_equal(np.sort(np.concatenate(seen)), values)
    assert min(np.ptp(rows) for rows in seen) > 8000
    assert len(reads) == 1000 + (2000 if room == 2**30 else 1000)
    assert sum(field.values._buffer.nbytes for field in data.fields) <= room


@pytest.mark.parametrize("room", [0, 10**6])
def test_a_pass_can_start_at_any_batch(backend, monkeypatch, room):
    devices = backend_for(replicas(backend, 2).devices)
    monkeypatch.setattr(devices, "room_for_data", lambda: room)
    whole, resumed = (array_feed.ArrayFeed(Data.of(X), 8, devices, reused=True) for _ in range(2))
    wanted = [batch.rows.tolist() for number in (0, 1, 2) for batch in whole.batches(5, number)]
    assert [batch.rows.tolist() for batch in whole.batches(5, 1, start=3)] == wanted[10:14]
    assert [batch.rows.tolist() for _, batch in zip(range(18), resumed.endless(5, 3), strict=False)] == wanted[3:]
    devices.synchronize()


def test_streaming_holds_no_copy_of_the_data(tmp_path):
    model = mirrored.Sequential([mirrored.Input((4096,)), layers.Dense(1)])
    model.compile("sgd", "mse")

    def peak(rows):
        x = np.memmap(tmp_path / str(rows), "float32", "w+", shape=(rows, 4096))
        tracemalloc.start()
        trained(model, x, np.zeros(rows), batch_size=128)
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    with replicas("cpu"):
        peak(128)
        assert peak(10240)[0] < 1.1 * peak(1024)[0]


def test_data_and_results_larger_than_the_device(backend):
    x = np.broadcast_to(np.arange(8192, dtype="float32")[:, None] / 8192, (8192, 8192))  # 256 MB
    model = mirrored.Sequential([mirrored.Input((8192,)), layers.Rescaling(2.0), layers.PReLU()])
    model.compile("sgd", "mse")
    with replicas(backend) as strategy:
        gc.collect()
        mirrored.release_memory()
        room = 128 << 20 if backend == "gpu" else 64 << 20
        mirrored.set_memory_limit(budget_of(strategy.devices[0]).used + room, strategy.devices)
        try:
            model.fit(x, x[:, :1], epochs=2, steps_per_epoch=20, verbose=0)
            np.testing.assert_array_equal(model.predict(x, verbose=0)[:, ::1000], 2 * x[:, ::1000])
        finally:
            mirrored.set_memory_limit(None, strategy.devices)


def test_results_larger_than_the_host_go_to_a_file(backend, monkeypatch):
    with replicas(backend, 2):
        model = classifier()
        wanted = model.predict(X, verbose=0)
        monkeypatch.setattr(stored, "room_on_host", lambda: 10)
        got = model.predict(X, verbose=0)
    assert isinstance(got, np.memmap)
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("stack", "shape", "message"),
    [
        ([layers.Conv2D(64, 1)], (512, 256, 256, 1), "`conv` takes fewer than 2\\^31 elements in a tensor"),
        ([layers.Activation(lambda x: mirrored.ops.reshape(x, (-1,)))], (2**16, 2**15), "along one axis"),
        ([layers.Rescaling(2)], (1, 2**16, 2**15), "One row"),
    ],
)
def test_tensors_too_large_for_a_kernel_are_refused_before_any_memory_is_taken(stack, shape, message):
    with pytest.raises(ValueError, match=message):
        mirrored.Sequential(stack).predict_on_batch(np.broadcast_to(np.uint8(0), shape))


@pytest.mark.gpu
def test_elementwise_work_and_sums_on_more_than_2_31_elements(rng):
    class Sums(mirrored.Model):
        def call(self, x):
            y = mirrored.ops.cast(x, "int32") * 3 + 1
            return mirrored.ops.sum(y, axis=1), mirrored.ops.sum(x * 2 + 1, axis=0)[None, :2] + y[:, :2]

    marks, width = rng.integers(0, 100, 2**15 + 9, dtype="uint8"), 2**16
    with replicas("gpu"):
        rows, columns = Sums().predict_on_batch(np.broadcast_to(marks[:, None], (len(marks), width)))
    wide = marks.astype("int64")
    np.testing.assert_array_equal(rows, (wide * 3 + 1) * width)
    np.testing.assert_array_equal(columns[:, 1], (wide * 2 + 1).sum() + wide * 3 + 1)
