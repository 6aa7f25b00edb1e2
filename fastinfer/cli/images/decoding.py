"""Reads image files as `keras.utils.load_img` does, on threads that keep ahead of the model."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.scoring.parts import Part

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "hamming", "box", "lanczos")

_MODES = {1: ("L", "I;16", "I"), 3: ("RGB",), 4: ("RGBA",)}  # by channels. Any other becomes the first
_FORMATS = (
    "JPEG",
    "PNG",
    "BMP",
    "GIF",
    "TIFF",
    "WEBP",
    "PPM",
    "AVIF",
)  # Pillow gives some others to programs


@dataclass(frozen=True)
class Frame:
    """How an image fills a row of the model's input."""

    size: tuple[int, int] | None  # height and width. None keeps each image's own
    channels: int
    is_channels_first: bool
    rank: int  # of a row: 1 if it is flat, and 2 if it has no axis for the one channel

    @staticmethod
    def of(ports: Sequence[Port], size: tuple[int, int] | None) -> Frame:
        if len(ports) > 1 or ports[0].dtype in ("string", "bool"):
            raise InputError("images need a model with one input, of numbers")
        shape = ports[0].shape[1:]
        is_first = len(shape) == 3 and shape[2] not in _MODES
        sides: Sequence[int | None]
        channels: int | None
        if len(shape) == 1 and size and shape[0] and shape[0] % math.prod(size) == 0:
            sides, channels = size, shape[0] // math.prod(size)
        else:
            *sides, channels = (
                (*shape[1:], shape[0]) if is_first else shape if len(shape) == 3 else (*shape, 1)
            )
        if len(sides) != 2 or channels is None or channels not in _MODES:
            advice = ". If that is a flattened one, give its --image-size" * (len(shape) == 1)
            raise InputError(f"the model's input has the shape {ports[0].shape}, which is no image's{advice}")
        height, width = sides
        if size and (height not in (None, size[0]) or width not in (None, size[1])):
            raise InputError(f"--image-size does not fit the model's input, of the shape {ports[0].shape}")
        if not size and (height is None) != (width is None):
            raise InputError("the model leaves one side of the image open: pass --image-size")
        return Frame(size or ((height, width) if height and width else None), channels, is_first, len(shape))

    def row(self, pixels: Array) -> Array:
        """`pixels` has the axes height, width and channel."""
        if self.rank < 3:
            return pixels.ravel() if self.rank == 1 else pixels[..., 0]
        return pixels.transpose(2, 0, 1) if self.is_channels_first else pixels


def decode(name: str, frame: Frame, interpolation: str) -> Array:
    from PIL import Image, UnidentifiedImageError

    Image.init()
    try:
        with Image.open(name, formats=[x for x in _FORMATS if x in Image.OPEN]) as file:
            modes = _MODES[frame.channels]
            image = file if file.mode in modes else file.convert(modes[0])
            if frame.size and image.size != frame.size[::-1]:
                image = image.resize(frame.size[::-1], Image.Resampling[interpolation.upper()])
            return np.atleast_3d(np.asarray(image, "float32"))
    except UnidentifiedImageError:
        raise InputError(f"{name} is no image in one of the formats {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"the image {name} cannot be read: {error}") from None


def parts_of(names: Sequence[str], read: Callable[[str], Array], rows: int, threads: int) -> Generator[Part]:
    """Yields parts of up to `rows` images of one shape. The next part is read while the caller works."""
    pairs = zip(names, _ahead(read, names, rows + threads, threads), strict=True)
    for _, alike in itertools.groupby(pairs, lambda pair: pair[1].shape):
        while part := list(itertools.islice(alike, rows)):
            files = np.array([name.encode(errors="backslashreplace").decode() for name, _ in part], object)
            yield Part([np.stack([row for _, row in part])], {"file": files}, files)


def _ahead(read: Callable[[str], Array], names: Iterable[str], count: int, threads: int) -> Iterator[Array]:
    pool, started = ThreadPoolExecutor(threads), deque[Future[Array]]()
    try:
        for name in names:
            started.append(pool.submit(read, name))
            if len(started) > count:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
