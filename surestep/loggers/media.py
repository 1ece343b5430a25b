"""What can be logged besides numbers and text: `Image`, `Audio` and `Histogram`.

Each takes tensors, arrays or lists, and keeps a NumPy copy in the one form that all loggers read. A matplotlib figure
or a PIL image can be logged directly, and becomes an `Image`.
"""

import io
import math
import wave
from typing import Any, TypeAlias

import numpy as np

from ..errors import SurestepError

_CHANNEL_COUNTS = (1, 3, 4)  # Grey, RGB and RGBA.


class Image:
    """An image to log, with `trainer.log` or from a `sample_fn`.

    Args:
        picture: A PIL image, a matplotlib figure, or an array or tensor of shape (H, W), (C, H, W) or (H, W, C). A
            batch of shape (N, C, H, W) or (N, H, W, C) is laid out as a grid. Values are uint8 or lie from 0 to 1; any
            other range is rescaled.

    Attributes:
        pixels (numpy.ndarray): The image as RGB bytes of shape (H, W, 3).

    Examples:
        ```python
        from surestep.loggers import Image

        trainer.log({"grid": Image(generated)}, "sample")
        ```
    """

    def __init__(self, picture: Any) -> None:
        if hasattr(picture, "savefig"):
            import PIL.Image

            png = io.BytesIO()
            picture.savefig(png, format="png")
            picture = PIL.Image.open(png)
        pixels = _to_numpy(picture.convert("RGB") if hasattr(picture, "convert") else picture)
        if pixels.ndim == 2:
            pixels = pixels[..., None]
        if pixels.ndim in (3, 4) and pixels.shape[-1] not in _CHANNEL_COUNTS:
            pixels = np.moveaxis(pixels, -3, -1)
        if pixels.ndim not in (3, 4) or pixels.shape[-1] not in _CHANNEL_COUNTS:
            raise SurestepError(
                f"An image of shape {np.shape(picture)} cannot be shown. Give (H, W), (C, H, W) or (N, C, H, W)."
            )
        if pixels.dtype != np.uint8:
            pixels = _scale_to_bytes(pixels)
        if pixels.ndim == 4:
            pixels = _make_grid(pixels)
        rgb = np.repeat(pixels, 3, -1) if pixels.shape[-1] == 1 else pixels[..., :3]
        self.pixels = np.ascontiguousarray(rgb)


class Audio:
    """A sound to log, with `trainer.log` or from a `sample_fn`.

    Args:
        samples: One channel, as a tensor, an array or a list. Values outside of -1 to 1 are clipped.
        rate: The sample rate in Hz.
    """

    def __init__(self, samples: object, rate: int) -> None:
        self.samples = np.nan_to_num(_to_numpy(samples).squeeze()).clip(-1, 1)
        self.rate = rate
        if self.samples.ndim != 1:
            raise SurestepError(f"Audio of shape {self.samples.shape} cannot be played. Give one channel.")

    def wav(self) -> bytes:
        """Return the content of a 16-bit WAV file."""
        content = io.BytesIO()
        with wave.open(content, "wb") as file:
            file.setparams((1, 2, self.rate, 0, "NONE", ""))
            file.writeframes((self.samples * 32767).astype("<i2").tobytes())
        return content.getvalue()


class Histogram:
    """A distribution to log, in 64 bins, with `trainer.log` or from a `sample_fn`.

    Args:
        values: A tensor, an array or a list of any shape. Values that are not finite are left out.
    """

    def __init__(self, values: object) -> None:
        flat = _to_numpy(values).ravel().astype(float)
        self.values = flat[np.isfinite(flat)]
        self.counts, self.edges = np.histogram(self.values, 64)


Loggable: TypeAlias = float | str | Image | Audio | Histogram


def to_loggable(name: str, value: Any) -> Loggable:
    """Convert a one-element tensor or array to a number, and a matplotlib figure or PIL image to an `Image`."""
    if hasattr(value, "item") and all(size == 1 for size in value.shape):
        return value.item()
    if hasattr(value, "savefig") or hasattr(value, "getpixel"):
        return Image(value)
    if not isinstance(value, int | float | str | Image | Audio | Histogram):
        raise SurestepError(
            f'"{name}" is a {type(value).__name__}, which cannot be logged. Give a number, text or a figure, or wrap '
            "it in Image, Audio or Histogram from surestep.loggers."
        )
    return value


def _to_numpy(values: object) -> np.ndarray:
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        values = tensor.float() if tensor.is_floating_point() else tensor  # NumPy has no bfloat16.
    return np.asarray(values)


def _scale_to_bytes(pixels: np.ndarray) -> np.ndarray:
    pixels = np.nan_to_num(pixels.astype(float), posinf=0, neginf=0)
    is_in_unit_range = pixels.min() >= 0 and pixels.max() <= 1
    low, high = (0, 1) if is_in_unit_range else (pixels.min(), pixels.max())
    return np.round(255 * (pixels - low) / (high - low or 1)).astype(np.uint8)


def _make_grid(pictures: np.ndarray) -> np.ndarray:
    """Lay out a batch of shape (N, H, W, C) as one nearly square picture, with a black line between neighbours."""
    columns = math.ceil(math.sqrt(len(pictures)))
    rows = math.ceil(len(pictures) / columns)
    empty_cells = rows * columns - len(pictures)
    framed = np.pad(pictures, ((0, empty_cells), (0, 1), (0, 1), (0, 0)))
    strips = [np.concatenate(list(row), axis=1) for row in np.split(framed, rows)]
    return np.concatenate(strips)[:-1, :-1]
