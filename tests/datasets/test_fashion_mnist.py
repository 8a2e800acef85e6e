import gzip
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from mirrored import cache
from mirrored.datasets import fashion_mnist, sources


@pytest.fixture
def arrays(tmp_path, monkeypatch, rng):
    """A small data set in `served`, behind a server on loopback, with an empty cache and no other source."""
    served, cached = tmp_path / "served", tmp_path / "cache"
    served.mkdir()
    cached.mkdir()
    arrays, files = [], []
    for file in fashion_mnist._FILES:
        array = rng.integers(0, 256, (5, *file.shape[1:]), dtype=np.uint8)
        content = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes() + array.tobytes()
        (served / file.name).write_bytes(gzip.compress(content))
        arrays.append(array)
        files.append(file._replace(shape=array.shape, sha256=hashlib.sha256(content).hexdigest()))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        monkeypatch.setattr(sources, "URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(fashion_mnist, "_FILES", files)
        monkeypatch.setattr(fashion_mnist, "_DEBIAN_FOLDER", tmp_path / "absent")
        monkeypatch.setattr(cache, "folder", lambda name: cached)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("MIRRORED_DATA", raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield arrays
        server.shutdown()


def assert_loads(arrays, *path):
    train, test = fashion_mnist.load_data(*path)
    for loaded, expected in zip(train + test, arrays, strict=True):
        np.testing.assert_array_equal(loaded, expected, strict=True)
        assert loaded.flags.writeable


def test_local_folders_need_no_download(arrays, tmp_path, monkeypatch):
    folder = (tmp_path / "served").rename(tmp_path / "fashion-mnist")
    assert_loads(arrays, folder)
    with monkeypatch.context() as patch:
        patch.setenv("MIRRORED_DATA", str(tmp_path))
        assert_loads(arrays)
    monkeypatch.setattr(fashion_mnist, "_DEBIAN_FOLDER", folder)
    assert_loads(arrays)


def test_a_named_folder_must_hold_the_files(arrays, tmp_path):
    (tmp_path / "served/t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(FileNotFoundError, match=r"Fashion-MNIST: t10k-labels-idx1-ubyte\.gz"):
        fashion_mnist.load_data(tmp_path / "served")


def test_downloads_are_kept_and_repaired(arrays, tmp_path):
    assert_loads(arrays)
    next((tmp_path / "cache").iterdir()).write_bytes(b"damaged")
    assert_loads(arrays)
    (tmp_path / "served").rename(tmp_path / "gone")
    assert_loads(arrays)
    assert len(list((tmp_path / "cache").iterdir())) == 4


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(gzip.compress(b"other data")), "SHA-256"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "damaged"),
        (lambda path: path.unlink(), "404"),
    ],
)
def test_a_failed_download_leaves_nothing(arrays, tmp_path, spoil, cause):
    spoil(tmp_path / "served/train-images-idx3-ubyte.gz")
    with pytest.raises(OSError, match=f"{cause}.*MIRRORED_DATA"):
        fashion_mnist.load_data()
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.skipif(not fashion_mnist._DEBIAN_FOLDER.is_dir(), reason="dataset-fashion-mnist is not installed")
def test_the_real_data():
    (x_train, y_train), (x_test, y_test) = fashion_mnist.load_data(fashion_mnist._DEBIAN_FOLDER)
    assert (x_train.shape, x_test.shape) == ((60_000, 28, 28), (10_000, 28, 28))
    assert np.bincount(y_train).tolist() == [6000] * 10
    assert np.bincount(y_test).tolist() == [1000] * 10
