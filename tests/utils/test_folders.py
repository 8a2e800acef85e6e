"""Data sets of the files in folders, as people really have them."""

import os
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mirrored import utils

Image = pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def folder(tmp_path):
    """Five images of each class, each of one grey: its number among all ten."""
    for number in range(10):
        path = tmp_path / ["cat", "dog"][number // 5] / f"{number}.{['png', 'BMP'][number % 2]}"
        path.parent.mkdir(exist_ok=True)
        Image.new("L", (5 + number, 7), number).save(path)
    (tmp_path / "cat/notes.txt").touch()
    return tmp_path


def test_images_keep_their_labels_through_a_split(folder):
    options = {"image_size": (4, 6), "batch_size": 3, "validation_split": 0.3, "seed": 1, "verbose": False}
    training, validation = utils.image_dataset_from_directory(folder, subset="both", **options)
    alone = utils.image_dataset_from_directory(folder, subset="validation", **options)
    assert (training.class_names, len(training), alone.file_paths) == (["cat", "dog"], 3, validation.file_paths)
    images, labels = map(np.concatenate, zip(*training, *validation, strict=True))
    assert (images.shape, images.dtype, labels.dtype) == ((10, 4, 6, 3), "float32", "int32")
    numbers = images.mean((1, 2, 3)).round()
    assert sorted(numbers) == list(range(10))
    np.testing.assert_array_equal(labels, numbers // 5)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"label_mode": "binary"}, [[0]] * 5 + [[1]] * 5),
        ({"label_mode": "categorical", "class_names": ["dog"]}, [[1]] * 5),
        ({"labels": list(range(9, -1, -1))}, list(range(9, -1, -1))),
    ],
)
def test_label_modes(folder, options, wanted):
    ((images, labels),) = utils.image_dataset_from_directory(folder, color_mode="grayscale", shuffle=False, **options)
    assert (images.shape[1:], labels.tolist()) == ((256, 256, 1), wanted)


def test_bad_folders_and_images_are_named(folder):
    with pytest.raises(ValueError, match=r"subfolders of .*cat"):
        utils.image_dataset_from_directory(folder / "cat")
    with pytest.raises(ValueError, match="`seed`"):
        utils.image_dataset_from_directory(folder, validation_split=0.2, subset="training")
    (folder / "dog/broken.jpg").write_text("no image")
    with pytest.raises(OSError, match=r"broken\.jpg"):
        list(utils.image_dataset_from_directory(folder, labels=None, image_size=(2, 2)))


def everything(folder, **options):
    dataset = utils.image_dataset_from_directory(folder, image_size=(4, 6), shuffle=False, verbose=False, **options)
    ((images, labels),) = dataset
    return images, labels, dataset.class_names


@pytest.mark.parametrize("options", [{"follow_links": True}, {"labels": range(10)}])
def test_clutter_changes_nothing(folder, options):
    clean = everything(folder, **options)
    for name in "cat/._0.png", "._cat", ".DS_Store", "dog/Thumbs.db", "__MACOSX/cat/._0.png":
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"\0\5\26\7")
    for name in "cat/.ipynb_checkpoints", "dog/@eaDir/5.BMP", "$RECYCLE.BIN":
        shutil.copytree(folder / "cat", folder / name, ignore=shutil.ignore_patterns(".*"))
    (folder / "cat/all").symlink_to(folder)
    np.testing.assert_equal(everything(folder, **options), clean)


def turned(pixels, path):
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone that is held upright tags its pictures
    Image.fromarray(np.rot90(pixels)).save(path, exif=exif)


def deep(pixels, path):
    Image.fromarray(pixels.astype("uint16") * 257).save(path)


def saved_as(mode, **options):
    return lambda pixels, path: Image.fromarray(pixels).convert(mode).save(path, **options)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.tif", saved_as("L")),
        ("a.TIFF", saved_as("CMYK")),
        ("a.tif", saved_as("F")),
        ("a.webp", saved_as("RGB", lossless=True)),
        ("a.pgm", saved_as("L")),
        ("a.png", saved_as("LA")),
        ("a.png", saved_as("P", transparency=bytes(range(256)))),
        ("a.png", saved_as("L", exif=b"Exif\0\0damaged tags")),
        ("a.jpg", saved_as("RGB", format="png")),
        ("a.png", turned),
        ("a.tif", turned),
        ("a.png", deep),
        ("a.tif", deep),
    ],
)
def test_an_image_is_the_same_however_it_is_saved(name, save, tmp_path, rng):
    pixels = rng.integers(256, size=(4, 6), dtype="uint8")
    (tmp_path / "only").mkdir()
    save(pixels, tmp_path / "only" / name)
    assert_array_equal(everything(tmp_path)[0], [np.dstack([pixels] * 3)])
    assert_array_equal(utils.load_img(tmp_path / "only" / name, upright=True), np.dstack([pixels] * 3))


def test_load_img_keeps_the_stored_pixels_as_keras_does(tmp_path, rng):
    pixels = rng.integers(256, size=(4, 6), dtype="uint8")
    turned(pixels, path := tmp_path / "photo.png")
    with pytest.warns(UserWarning, match=r"photo\.png.*upright=True"):
        assert_array_equal(utils.load_img(path, "grayscale"), np.rot90(pixels))
    assert_array_equal(utils.load_img(path, "grayscale", upright=False), np.rot90(pixels))
    Image.fromarray(pixels.astype("uint16")).save(path := tmp_path / "mask.png")
    assert_array_equal(utils.load_img(path), np.dstack([pixels] * 3))


@pytest.mark.parametrize("suffix", ["png", "jpg", "gif", "bmp", "tif", "webp"])
@pytest.mark.filterwarnings("ignore")
def test_a_file_that_is_cut_off_anywhere_is_named(suffix, tmp_path, rng):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(rng.integers(256, size=(200, 200, 3), dtype="uint8")).save(path)
    whole = path.read_bytes()
    between_chunks = [whole.rfind(b"IDAT") + 1] if suffix == "png" else []
    for size in [0, 5, 14, 20, 40, 200, len(whole) // 2, *between_chunks]:
        path.write_bytes(whole[:size])
        with pytest.raises(OSError, match=rf"cut\.{suffix}"):
            everything(tmp_path, labels=[0])


def test_pixels_of_an_unknown_scale_are_refused(folder):
    Image.fromarray(np.float32([[0, 0.5]])).save(folder / "cat/depth.tif")
    with pytest.raises(OSError, match=r"depth\.tif.* 0 to 0\.5"):
        everything(folder)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("eel/notes.txt", {}, "no images .*eel"),
        ("dog/phone.HEIC", {}, r"phone\.HEIC"),
        ("loose.png", {}, r"loose\.png.* no class"),
        ("dog/mask.tif", {"labels": range(10)}, r"mask\.tif"),
    ],
)
def test_what_is_left_out_is_reported(folder, name, options, words):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).touch()
    with pytest.warns(UserWarning, match=words):
        assert len(everything(folder, **options)[0]) == 10


def test_a_folder_that_cannot_be_listed_is_not_passed_over(folder, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("dog"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(PermissionError, match="dog"):
        everything(folder)


def test_class_names_and_labels_as_people_give_them(folder):
    (folder / "dog").rename(folder / "e\u0301lan")
    _, labels, names = everything(folder, class_names=np.array(["\xe9lan", "cat"]))
    assert (names, labels.tolist()) == (["\xe9lan", "cat"], [0] * 5 + [1] * 5)
    assert everything(folder, labels=[0.5] * 10)[1].tolist() == [0.5] * 10
    for options, words in [
        ({"class_names": ["cat", "cat"]}, "differ"),
        ({"labels": ["cat"] * 10}, "must be numbers"),
        ({"labels": [-1, 1] * 5, "label_mode": "categorical"}, "from 0"),
    ]:
        with pytest.raises(ValueError, match=words):
            everything(folder, **options)


@pytest.fixture
def reviews(tmp_path):
    for number in range(10):
        path = tmp_path / ["neg", "pos"][number // 5] / f"{number}.txt"
        path.parent.mkdir(exist_ok=True)
        mark, newline = ["", "\ufeff"][number % 2], ["\n", "\r\n", "\r"][number % 3]
        path.write_bytes(f"{mark}{number}{newline}café 映画 🎬".encode())
    (tmp_path / "pos/._5.txt").write_bytes(b"\0\5\26\7\xff")
    return tmp_path


def test_texts_keep_their_labels_through_a_split(reviews):
    options = {"batch_size": 3, "validation_split": 0.3, "seed": 1, "subset": "both"}
    training, validation = utils.text_dataset_from_directory(reviews, **options)
    texts, labels = map(np.concatenate, zip(*training, *validation, strict=True))
    assert (training.class_names, len(training), texts.dtype, labels.dtype) == (["neg", "pos"], 3, object, "int32")
    assert sorted(texts) == [f"{number}\ncafé 映画 🎬" for number in range(10)]
    assert labels.tolist() == [int(text[0]) // 5 for text in texts]


def test_single_texts_of_a_limited_length(reviews):
    dataset = utils.text_dataset_from_directory(reviews, None, batch_size=None, max_length=8, shuffle=False)
    assert dataset[1] == "1\ncafé 映"
    assert [(batch.dtype, len(batch)) for batch in dataset.batch(6)] == [(object, 6), (object, 4)]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_text_in_another_encoding_is_named(encoding, tmp_path):
    (tmp_path / "old.txt").write_text("café noir", encoding=encoding)
    with pytest.raises(ValueError, match=r"old\.txt.*`encoding`"):
        list(utils.text_dataset_from_directory(tmp_path, None))
    assert utils.text_dataset_from_directory(tmp_path, None, encoding=encoding)[0].tolist() == ["café noir"]
    with pytest.raises(ValueError, match="`encoding`"):
        utils.text_dataset_from_directory(tmp_path, None, encoding="plain")
