"""Each worker reads only its own rows, and all still learn what one device does."""

import h5py
import numpy as np
import pytest

import mirrored
from mirrored import layers, utils
from mirrored.training.data import stored
from tests.cluster.jobs import launch
from tests.cluster.scripts import classifier, data
from tests.cluster.test_training import assert_close

ROWS, BATCH = 26, 12  # so the last batch leaves the third worker no row


class Rows(utils.PyDataset):
    def __init__(self):
        super().__init__(workers=2)
        (self.x, self.y), self.loaded = data(ROWS), []

    def __len__(self):
        return -(-ROWS // BATCH)

    def __getitem__(self, index):
        numbers = range(ROWS)[BATCH * index :][:BATCH]
        x = np.full((len(numbers), 6), np.nan, "float32")
        for row in self.rows_needed(len(numbers)):
            x[row] = self.x[numbers[row]]
            self.loaded.append(numbers[row])
        return x, self.y[numbers]


class Reversed(utils.PyDataset):
    """It needs other rows of the data set that it wraps than it gives."""

    def __init__(self):
        self.inner = Rows()

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return tuple(array[::-1] for array in self.inner[index])


def from_a_dataset(folder):
    model, rows = classifier(), Rows()
    model.fit(rows, verbose=0)
    model.fit(Reversed(), verbose=0)
    return model.get_weights(), rows.loaded


def from_hdf5(folder):
    model, read, real = classifier(), [], stored.Hdf5Rows.read
    with h5py.File(f"{folder}/rows.h5") as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored.Hdf5Rows, "read", lambda self, rows: read.extend(rows) or real(self, rows))
        model.fit(file["x"], data(ROWS)[1], BATCH, verbose=0)
    return model.get_weights(), read


def from_images(folder):
    from PIL import Image

    model = mirrored.Sequential(
        [mirrored.Input((4, 4, 3)), layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    images = utils.image_dataset_from_directory(f"{folder}/images", image_size=(4, 4), batch_size=BATCH, verbose=False)
    model.fit(images.map(lambda x, y: (x[::-1], y[::-1])), verbose=0)
    opened, real = [], Image.open
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Image, "open", lambda file: opened.append(file) or real(file))
        model.fit(images.take(2), verbose=0)
    count = len(opened)
    model.fit(images, verbose=0)
    return model.get_weights(), count


def from_each_source(folder, where=None):
    with mirrored.device(where) if where else mirrored.MultiWorkerMirroredStrategy(timeout=100):
        return [utils.set_random_seed(0) or source(folder) for source in (from_a_dataset, from_hdf5, from_images)]


def test_workers_share_the_reading(tmp_path, rng):
    pytest.importorskip("PIL")
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("x", data=data(ROWS)[0], chunks=(1, 6), compression="gzip")
    for number in range(ROWS):
        (folder := tmp_path / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        utils.save_img(folder / f"{number}.png", rng.integers(256, size=(4, 4, 3)))
    job = launch(3, from_each_source, tmp_path, folder=tmp_path)
    assert job.status == 0
    for own in job.results:
        assert_close([weights for weights, _ in own], [weights for weights, _ in from_each_source(tmp_path, "cpu")])
    of_dataset, of_hdf5, of_images = ([own[source][1] for own in job.results] for source in range(3))
    for read in (of_dataset, of_hdf5):
        assert sorted(row for own in read for row in own) == list(range(ROWS))
    assert of_images == [2 * BATCH // 3] * 3


@pytest.mark.parametrize("is_sparing", [False, True])
@pytest.mark.parametrize("chunk_rows", [1, 3, 50])
def test_any_rows_of_part_of_a_file_are_read_right(tmp_path, rng, monkeypatch, is_sparing, chunk_rows):
    monkeypatch.setattr(stored, "_LEAST_BLOCK_BYTES", 160)
    x = rng.normal(size=(101, 2))
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        rows = stored.Hdf5Rows(file.create_dataset("x", data=x, chunks=(chunk_rows, 2)))[7:]
        rows.is_sparing = is_sparing
        for _ in range(60):
            wanted = rng.integers(len(rows), size=rng.integers(1, 5))
            values, places = rows.locate(wanted)
            np.testing.assert_array_equal(values[places], x[7:][wanted])
