"""Images in folders, one folder for each class."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrored import ops
from mirrored.graph.tensor import Array
from mirrored.ops import data_formats
from mirrored.ops.checks import one_of
from mirrored.utils.file_datasets import FileBatching
from mirrored.utils.folders import FileType, list_samples
from mirrored.utils.pictures import COLOR_MODES, converted, img_to_array, opened, pillow

_IMAGES = FileType(
    "images",
    keras_suffixes=(".bmp", ".gif", ".jpeg", ".jpg", ".png"),
    more_suffixes=(".jfif", ".pgm", ".ppm", ".tif", ".tiff", ".webp"),
    unread_suffixes=(".arw", ".avif", ".cr2", ".dcm", ".dng", ".heic", ".heif", ".jp2", ".jxl", ".nef", ".psd", ".svg"),
)


def image_dataset_from_directory(
    directory: str | os.PathLike[str],
    labels: Any = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    color_mode: str = "rgb",
    batch_size: int | None = 32,
    image_size: tuple[int, int] = (256, 256),
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    interpolation: str = "bilinear",
    follow_links: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    data_format: str | None = None,
    format: str = "tf",
    verbose: bool = True,
) -> Any:
    """Make a data set of the images in a folder that has a subfolder for each class. This needs Pillow.

    Returns a `PyDataset` of `(images, labels)` batches, with the attributes `class_names` and `file_paths`. Images are
    float32 from 0 to 255, of shape `(batch, height, width, channels)` unless `data_format` is "channels_first".

    - `labels`: "inferred" from the subfolders, None for images alone, or a list in the order of the sorted paths.
    - `label_mode`: "int" for class numbers, "categorical" for one-hot rows, "binary" for 0 or 1 of shape `(batch, 1)`,
      or None for no labels.
    - `class_names`: the subfolders to use, in the order of their numbers. By default all, sorted.
    - `color_mode`: "grayscale", "rgb" or "rgba".
    - `batch_size`: None gives single samples.
    - `image_size`: the `(height, width)` to resize to, by `interpolation`. Images are stretched, unless
      `crop_to_aspect_ratio` or `pad_to_aspect_ratio` is set.
    - `shuffle`, `seed`: whether each pass has a new order, and its seed. A shuffled split needs a seed.
    - `validation_split`, `subset`: the fraction to hold out, and which part to return: "training", "validation", or
      "both" for a list of the two.
    - `follow_links`: whether to enter folders that are symbolic links.
    - `format`: accepted for Keras scripts. The result is always a `PyDataset`.
    - `verbose`: whether to print how many images were found.

    Hidden files and folders are skipped. A class with no images, or an image that is left out, gets a warning.
    """
    one_of("color_mode", color_mode, COLOR_MODES)
    data_format = data_formats.standardize(data_format)
    one_of("format", format, ("tf", "grain"))
    batching = FileBatching(label_mode, batch_size, shuffle, seed, validation_split, subset)
    pillow()

    def resize(pixels: Array) -> Any:
        fitting = crop_to_aspect_ratio, pad_to_aspect_ratio
        return ops.image.resize(pixels, image_size, interpolation, False, *fitting, data_format=data_format)

    def read(path: str) -> Array:
        with opened(path) as image:
            pixels = img_to_array(converted(image, color_mode), data_format)
        return np.asarray(resize(pixels))

    resize(np.zeros((2, 2, 2), np.float32))  # so that it refuses bad arguments now
    listing = list_samples(directory, _IMAGES, labels, class_names, follow_links)
    return batching.datasets(
        listing, lambda paths: np.stack(list(map(read, paths))), _IMAGES.noun, verbose, is_numeric=True
    )
