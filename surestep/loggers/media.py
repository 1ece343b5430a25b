"""What can be logged besides numbers and text: `Image`, `Audio`, `Histogram`, and matplotlib figures as they are."""

import io
import math
import wave
from typing import Any

import numpy as np

from ..errors import SurestepError


def _array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.asarray(values)


def _grid(pictures: np.ndarray) -> np.ndarray:
    columns = math.ceil(math.sqrt(len(pictures)))
    rows = math.ceil(len(pictures) / columns)
    framed = np.pad(pictures, ((0, rows * columns - len(pictures)), (0, 1), (0, 1), (0, 0)))
    return np.concatenate([np.concatenate(list(row), axis=1) for row in np.split(framed, rows)])[:-1, :-1]


class Image:
    """(H, W), (C, H, W), (H, W, C), a batch of the last two, a PIL image or a matplotlib figure.

    Values are bytes, or from 0 to 1. Any other range is stretched to fit.
    """

    def __init__(self, picture: Any) -> None:
        if hasattr(picture, "savefig"):
            import PIL.Image

            picture.savefig(drawn := io.BytesIO(), format="png")
            picture = PIL.Image.open(drawn)
        pixels = _array(picture.convert("RGB") if hasattr(picture, "convert") else picture)
        pixels = pixels[..., None] if pixels.ndim == 2 else pixels
        if pixels.ndim in (3, 4) and pixels.shape[-1] not in (1, 3, 4):
            pixels = np.moveaxis(pixels, -3, -1)
        if pixels.ndim not in (3, 4) or pixels.shape[-1] not in (1, 3, 4):
            raise SurestepError(
                f"An image of shape {np.shape(picture)} cannot be shown. Give (H, W), (C, H, W) or (N, C, H, W)."
            )
        if pixels.dtype != np.uint8:
            pixels = np.nan_to_num(pixels.astype(float), posinf=0, neginf=0)
            low, high = (0, 1) if pixels.min() >= 0 and pixels.max() <= 1 else (pixels.min(), pixels.max())
            pixels = np.round(255 * (pixels - low) / (high - low or 1)).astype(np.uint8)
        pixels = _grid(pixels) if pixels.ndim == 4 else pixels
        self.pixels = np.ascontiguousarray(np.repeat(pixels, 3, -1) if pixels.shape[-1] == 1 else pixels[..., :3])


class Audio:
    """One channel of samples from -1 to 1."""

    def __init__(self, samples: Any, rate: int) -> None:
        self.samples, self.rate = np.nan_to_num(_array(samples).squeeze()).clip(-1, 1), rate
        if self.samples.ndim != 1:
            raise SurestepError(f"Audio of shape {self.samples.shape} cannot be played. Give one channel.")

    def wav(self) -> bytes:
        with wave.open(content := io.BytesIO(), "wb") as file:
            file.setparams((1, 2, self.rate, 0, "NONE", ""))
            file.writeframes((self.samples * 32767).astype("<i2").tobytes())
        return content.getvalue()


class Histogram:
    def __init__(self, values: Any) -> None:
        flat = _array(values).ravel().astype(float)
        self.values = flat[np.isfinite(flat)]
        self.counts, self.edges = np.histogram(self.values, 64)


def loggable(name: str, value: Any) -> Any:
    if hasattr(value, "item") and all(size == 1 for size in value.shape):
        return value.item()
    if hasattr(value, "savefig") or hasattr(value, "getpixel"):
        return Image(value)
    if not isinstance(value, int | float | str | Image | Audio | Histogram):
        raise SurestepError(
            f'"{name}" is a {type(value).__name__}, which cannot be logged. '
            "Give a number, text or a figure, or wrap it in "
            "Image, Audio or Histogram from surestep.loggers."
        )
    return value
