"""Single images, between files, Pillow and arrays."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from mirrored.graph.tensor import Array
from mirrored.ops import data_formats
from mirrored.ops.checks import one_of

_ORIENTATION = 0x0112  # an EXIF tag
COLOR_MODES = {"grayscale": "L", "rgb": "RGB", "rgba": "RGBA"}
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "hamming", "box", "lanczos")

File = str | os.PathLike[str] | IO[bytes]


def pillow() -> Any:
    """The module `PIL.Image`."""
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError("Images need Pillow: pip install 'mirrored[images]'.") from error
    return Image


@contextmanager
def opened(path: File, upright: bool = True) -> Iterator[Any]:
    """Open a file's first image, and if `upright` rotate it as its EXIF tag says. Any error names the file."""
    library = pillow()
    from PIL import ImageOps

    # Given a name in place of an open file, Pillow scrambles an uncompressed TIFF that it has to turn.
    with open(path, "rb") if isinstance(path, str | bytes | os.PathLike) else nullcontext(path) as file:
        try:
            image = library.open(file)
            image.load()
            if upright:
                with suppress(Exception):  # damaged tags are common, and leave the pixels good
                    ImageOps.exif_transpose(image, in_place=True)
            yield image
        except library.UnidentifiedImageError as error:
            raise type(error)(f"Cannot read the image {path}: it is damaged, or of an unknown format.") from error
        except Exception as error:  # Pillow's decoders raise many types, SyntaxError among them
            raise OSError(f"Cannot read the image {path}: {str(error).rstrip('.')}. Replace or remove it.") from error


def converted(image: Any, color_mode: str) -> Any:
    """The image with 8 bits a channel. Pillow's own `convert` would clip deeper pixels to white."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        image = pillow().fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        low, high = image.getextrema()
        if low < 0 or high > 255 or (image.mode == "F" and 0 < high <= 1):
            raise ValueError(f"its 32-bit pixels span {low:g} to {high:g}, and only a scale of 0 to 255 is read")
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # any other way, Pillow warns
    return image.convert(COLOR_MODES[color_mode])


def load_img(
    path: File,
    color_mode: str = "rgb",
    target_size: tuple[int, int] | None = None,
    interpolation: str = "nearest",
    keep_aspect_ratio: bool = False,
    *,
    upright: bool | None = None,
) -> Any:
    """Read an image file, and return it as a Pillow image.

    - `color_mode`: "grayscale", "rgb" or "rgba".
    - `target_size`: a `(height, width)` to resize to, by `interpolation`.
    - `keep_aspect_ratio`: crop the middle to the target's proportions first, in place of stretching.
    - `upright`: True rotates a photo as its EXIF tag says, as `image_dataset_from_directory` does. False keeps it as
      stored, as Keras does. So does the default, but with a warning if the photo has such a tag.
    """
    one_of("color_mode", color_mode, COLOR_MODES)
    one_of("interpolation", interpolation, _INTERPOLATIONS)
    with opened(path, bool(upright)) as file:
        is_turned = _is_turned(file)
        is_deep_gray = color_mode == "grayscale" and file.mode in ("I", "I;16")
        image = file.copy() if is_deep_gray else converted(_narrowed(file), color_mode)
    if is_turned and upright is None:
        warnings.warn(
            f"The image {path} is stored turned or mirrored, as its EXIF tag says. Pass `upright=True` to get it as "
            "viewers and `image_dataset_from_directory` do, or `upright=False` to keep it as stored.",
            stacklevel=2,
        )
    if target_size is None:
        return image
    size = target_size[1], target_size[0]
    box = _middle(image.size, size) if keep_aspect_ratio else None
    return image.resize(size, pillow().Resampling[interpolation.upper()], box)


def _is_turned(image: Any) -> bool:
    with suppress(Exception):
        return image.getexif().get(_ORIENTATION) in range(2, 9)
    return False


def _narrowed(image: Any) -> Any:
    """Convert 16- or 32-bit pixels to 8 bits unscaled if they all fit, so that a mask keeps its class numbers."""
    if not image.mode.startswith(("I", "F")) or not 0 <= (pixels := np.asarray(image)).min() <= pixels.max() <= 255:
        return image
    return pillow().fromarray(pixels.astype(np.uint8)) if image.mode != "F" or pixels.max() > 1 else image


def _middle(size: tuple[int, int], like: tuple[int, int]) -> tuple[int, int, int, int]:
    """The left, top, right and bottom of the largest central box that has the proportions of `like`."""
    width, height = min(size[0], size[1] * like[0] // like[1]), min(size[1], size[0] * like[1] // like[0])
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return left, top, left + width, top + height


def _channel_axis(data_format: str | None) -> int:
    return 0 if data_formats.standardize(data_format) == "channels_first" else -1


def img_to_array(img: Any, data_format: str | None = None, dtype: Any = None) -> Array:
    """Convert a Pillow image to an array of shape `(height, width, channels)`, by default in float32.

    With `data_format="channels_first"`, the channels come first. Values are not rescaled.
    """
    pixels = np.asarray(img, dtype or "float32")
    if pixels.ndim not in (2, 3):
        raise ValueError(f"`img` must be one image, but has shape {pixels.shape}.")
    return np.moveaxis(np.atleast_3d(pixels), -1, _channel_axis(data_format))


def array_to_img(x: Any, data_format: str | None = None, scale: bool = True, dtype: Any = None) -> Any:
    """Convert an array of shape `(height, width, channels)`, with 1, 3 or 4 channels, to a Pillow image.

    `scale` stretches the values to span 0 to 255. `data_format` is as in `img_to_array`.
    """
    pixels, axis = np.asarray(x, dtype or "float32"), _channel_axis(data_format)
    if pixels.ndim != 3 or pixels.shape[axis] not in (1, 3, 4):
        place = "last" if axis else "first"
        raise ValueError(f"`x` must be one image with 1, 3 or 4 channels {place}, but has shape {pixels.shape}.")
    pixels = np.moveaxis(pixels, axis, -1)
    if scale:
        pixels = pixels - pixels.min()
        pixels = pixels / (pixels.max() or 1) * 255
    if pixels.shape[2] == 1:
        return pillow().fromarray(pixels[..., 0].astype("int32" if pixels.max() > 255 else "uint8"))
    return pillow().fromarray(pixels.astype("uint8"))


def save_img(
    path: File,
    x: Any,
    data_format: str | None = None,
    file_format: str | None = None,
    scale: bool = True,
    **kwargs: Any,
) -> None:
    """Write an array to an image file, converted as by `array_to_img`.

    `file_format` defaults to the suffix of `path`. A JPEG loses the alpha channel. `kwargs` go to Pillow's `save`.
    """
    image = array_to_img(x, data_format, scale)
    kind = file_format or (Path(path).suffix[1:] if isinstance(path, str | os.PathLike) else "")
    if kind.lower() in ("jpg", "jpeg"):
        image, file_format = image.convert("RGB") if image.mode == "RGBA" else image, "jpeg"
    image.save(path, file_format, **kwargs)
