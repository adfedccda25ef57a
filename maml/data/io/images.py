"""Decode one image, however it was saved, to bytes of shape (channels, size, size)."""

import io
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from maml.errors import UserError
from maml.validation import check_count

MAX_PIXELS = 80_000_000
MAX_SIZE = 4096
# Raise this whenever decoding changes, so that older caches are rebuilt.
DECODER_VERSION = 3

# Pillow knows more, but it hands some, such as EPS, to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "TGA")
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".heic", ".heif", ".jp2", ".tga"),
)
_FEWER_BITS = (
    "Some 16-bit images use only their lowest 8, 10 or 12 bits, and would be nearly black. Each is read at "
    "the least of those depths that holds it, so a dark one may come out too bright. To rule that out, "
    "scale them all to 16 bits."
)


@dataclass(frozen=True)
class ImageFormat:
    """How an image file becomes a model's input.

    The image is turned upright by its EXIF orientation, laid over white, cropped to its central square and
    resized with a Lanczos filter. Grey, palette, CMYK and 16-bit images are converted, and colour profiles
    are ignored. A 16-bit image that uses only its lowest 8, 10 or 12 bits would be nearly black, so it is
    read at the least of those depths that holds it, with a warning.

    Attributes:
        size: The pixels on each side of the input, at most 4,096.
        channels: 1 for grey, or 3 for colour.
        invert: If True, black is 1 and white is 0, as suits handwriting.

    Example:
        >>> import io
        >>> from PIL import Image
        >>> from maml.data import ImageFormat
        >>> file = io.BytesIO()
        >>> Image.new("RGB", (60, 40), "red").save(file, "PNG")
        >>> image = ImageFormat(size=8, channels=3).read(file.getvalue())
        >>> image.shape, image[:, 0, 0].tolist()
        (torch.Size([3, 8, 8]), [1.0, 0.0, 0.0])
    """

    size: int
    channels: int
    invert: bool = False

    def __post_init__(self) -> None:
        check_image_shape(self.size, self.channels)

    def read(self, data: bytes) -> torch.Tensor:
        """Decode one image.

        Args:
            data: The bytes of an image file.

        Returns:
            A float32 tensor of shape (channels, size, size), with values from 0 to 1.

        Raises:
            UserError: If the image cannot be read. The message gives the cause without a file's name.
        """
        pixels = decode_image(data, self.size, self.channels)
        return torch.from_numpy(255 - pixels if self.invert else pixels).float().div_(255)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def check_image_shape(size: int, channels: int) -> None:
    check_count("size", size)
    check_count("channels", channels)
    if size > MAX_SIZE:
        raise UserError(f"size is {size}, over the limit of {MAX_SIZE} pixels.")
    check_channels("channels", channels)


def check_channels(key: str, channels: int) -> None:
    if channels not in (1, 3):
        raise UserError(f"{key} must be 1 (grey) or 3 (colour), not {channels}.")


def decode_image(data: bytes, size: int, channels: int) -> np.ndarray:
    """The image in a file's bytes, whatever its extension says. An error gives the cause without a name."""
    if not data:
        raise UserError("the file is empty.")
    try:
        with _open(data) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(
                    f"it is {image.width}x{image.height}, over the limit of {MAX_PIXELS:,} pixels."
                )
            # A large JPEG decodes several times faster at a fraction of its size.
            image.draft(None, (8 * size, 8 * size))
            return to_pixels(image, size, channels, _deep_colour(image, data))
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise UserError(f"it is over the limit of {MAX_PIXELS:,} pixels.") from error
    except Image.UnidentifiedImageError as error:
        raise UserError("it is damaged, or not in a format that can be read.") from error
    except Exception as error:  # Each of Pillow's decoders reports damage in ways of its own.
        raise UserError(f"it is damaged ({error}).") from error


def _open(data: bytes) -> Image.Image:
    brands = data[8 : int.from_bytes(data[:4])] if data[4:8] == b"ftyp" else b""
    if brands and b"avif" not in brands:  # HEIC shares its container with AVIF, which Pillow reads itself.
        from pillow_heif import HeifImageFile

        # Registering the plug-in would change Pillow for the user's whole program.
        return HeifImageFile(io.BytesIO(data))
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _deep_colour(image: Any, data: bytes) -> np.ndarray | None:
    """The values of a 16-bit image of several channels, of which Pillow alone keeps only the high bytes."""
    if len(image.getbands()) == 1:
        return None
    # The codestream's header has the depth. Pillow's rounding turns such a file's white into black.
    if image.format == "JPEG2000" and data[data.index(b"\xff\x4f\xff\x51") + 42] & 0x7F > 7:
        raise UserError("it is a JPEG 2000 file with over 8 bits a colour. Save it as a PNG.")
    tags = getattr(image, "tag_v2", {})
    if not (data[24] == 16 if image.format == "PNG" else 16 in tags.get(ExifTags.Base.BitsPerSample, ())):
        return None
    planes = tags.get(ExifTags.Base.PlanarConfiguration) == 2
    # Pillow picks the bytes of compressed planes itself, and divides premultiplied colours by alpha.
    if (planes and image.tile[0].codec_name != "raw") or 1 in tags.get(ExifTags.Base.ExtraSamples, ()):
        if (planes and image.tile[0].codec_name == "raw") or np.asarray(image)[..., :3].max() < 16:
            raise UserError("its 16-bit colours are laid out in a way that cannot be read. Save it as a PNG.")
        return None
    if image.tile[0].args == "LA;16B":  # Its four bytes a pixel can pass for four channels.
        image.tile = [image.tile[0]._replace(args="RGBA")]
        return np.asarray(image).view(">u2")[..., [0, 0, 0, 1]]

    def bytes_of(opened: Any, order: str) -> np.ndarray:
        for place, tile in enumerate(opened.tile):
            mode, *rest = (tile.args,) if isinstance(tile.args, str) else tile.args
            opened.tile[place] = tile._replace(args=(f"{mode.partition(';')[0]};16{order}", *rest))
        return np.asarray(opened).astype(np.uint16)

    # Read in the wrong byte order, the low bytes pass for the high ones. libtiff gives the machine's order.
    little = sys.byteorder == "little" if image.tile[0].codec_name == "libtiff" else data[:2] == b"II"
    high, low = "LB" if little else "BL"
    with _open(data) as again:
        return bytes_of(image, high) << 8 | bytes_of(again, low)


def to_pixels(
    image: Image.Image, size: int | None, channels: int, deep: np.ndarray | None = None
) -> np.ndarray:
    """Turn upright, lay over white and, unless `size` is None, resize the central square.

    `deep` has the 16-bit values of a colour image.
    """
    # Loading a TIFF already turns it upright, and removes the tag.
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    image = _eight_bits(image, deep)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    # Before resizing, because Pillow resizes 1-bit and palette images by nearest neighbour whatever is asked.
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    image = image.convert("L" if channels == 1 else "RGB")
    # Pillow would write the other tags again, and fail on those that cameras get wrong.
    image.info.clear()
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    if size is not None:
        image = ImageOps.fit(image, (size, size), Image.Resampling.LANCZOS)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()


def _eight_bits(image: Image.Image, deep: np.ndarray | None) -> Image.Image:
    """Pillow's own conversion clips deep grey images at 255, which turns nearly every pixel white."""
    if deep is None and not image.mode.startswith(("I", "F")):
        return image
    values = np.atleast_3d(np.asarray(image) if deep is None else deep)
    values, alpha = np.split(values, [3 if image.mode == "RGBA" else 4], axis=2)
    least, most = values.min(), values.max()
    white = 1 if image.mode == "F" else 65535
    # Pillow opens some 16-bit files as 32-bit. In a true 32-bit file, small values may well mean 8 bits.
    unclear = image.mode == "I" and image.format not in ("PNG", "PPM") and 0 < most < 256
    if unclear or not 0 <= least <= most <= white:
        raise UserError(
            f"its 32-bit values run from {least:g} to {most:g}, so white is unknown. "
            "Save it with 8 or 16 bits."
        )
    # A PPM file states its white, and the others do not.
    if white == 65535 and image.format != "PPM" and 0 < most < 2**12:
        white = next(2**bits - 1 for bits in (8, 10, 12) if most < 2**bits)
        warnings.warn(_FEWER_BITS, stacklevel=1)
    scaled = values * np.float32(255 / white)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:  # White is zero.
        scaled = 255 - scaled
    if "transparency" in image.info:
        scaled[(values == image.info["transparency"]).all(axis=2)] = 255
    # Alpha may use all 16 bits where the colours do not.
    alpha = alpha * np.float32(255 / (white if alpha.max(initial=0) <= white else 65535))
    pixels = np.rint(np.dstack([scaled, alpha])).astype(np.uint8)
    return Image.frombytes("L" if deep is None else image.mode, pixels.shape[1::-1], pixels.tobytes())
