import io
import struct
import zlib
from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image

from maml import UserError
from maml.data import ImageFormat

COLOUR = np.random.RandomState(0).randint(256, size=(8, 8, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]
DEEP = GREY.astype(np.uint16) * 257


def saved(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def decoded(data, size=8, channels=3):
    image = ImageFormat(size, channels, invert=False).read(data)
    return (255 * image).round().byte().permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *(("RGB", name) for name in ("PNG", "BMP", "GIF", "TIFF", "PPM", "WEBP", "TGA")),
        ("RGBA", "PNG"),
        ("CMYK", "TIFF"),
    ],
)
def test_colour_in_any_form(mode, format):
    data = saved(Image.fromarray(COLOUR).convert(mode), format, lossless=True)
    np.testing.assert_array_equal(decoded(data), COLOUR)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("image", "format"),
    [
        *((Image.fromarray(GREY).convert(mode), "PNG") for mode in ("L", "LA", "P", "RGB")),
        *((DEEP, format) for format in ("PNG", "TIFF", "PPM")),
        *((deep, "TIFF") for deep in (DEEP.astype(">u2"), DEEP.astype(np.int32), GREY / np.float32(255))),
    ],
)
def test_grey_in_any_form(image, format, channels):
    np.testing.assert_array_equal(
        decoded(saved(image, format), channels=channels), np.dstack([GREY] * channels)
    )


def test_a_cmyk_jpeg_is_not_inverted():
    data = saved(Image.new("RGB", (300, 200), (200, 30, 90)).convert("CMYK"), "JPEG", quality=95)
    assert np.abs(decoded(data).astype(int) - (200, 30, 90)).max() <= 2


@pytest.mark.parametrize(
    ("mode", "clear"), [("RGBA", None), ("LA", None), ("P", 0), ("L", 0), ("I;16", 0), ("RGB", (0, 0, 0))]
)
def test_transparency_lies_over_white(mode, clear):
    options = {} if clear is None else {"transparency": clear}
    assert (decoded(saved(Image.new(mode, (8, 8)), **options)) == 255).all()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(orientation, format):
    turned = COLOUR.swapaxes(0, 1)
    stored = [
        COLOUR,
        COLOUR[:, ::-1],
        COLOUR[::-1, ::-1],
        COLOUR[::-1],
        turned,
        turned[::-1],
        turned[::-1, ::-1],
        turned[:, ::-1],
    ]
    exif = Image.Exif()
    exif[0x0112] = orientation
    np.testing.assert_array_equal(
        decoded(saved(stored[orientation - 1], format, exif=exif, lossless=True)), COLOUR
    )


def test_a_phones_jpeg_is_turned_and_cropped_at_its_centre():
    upright = np.full((900, 300), 128, np.uint8)
    upright[200:700, :150], upright[200:700, 150:] = 0, 255
    exif = Image.Exif()
    exif[0x0112] = 6
    image = decoded(saved(np.rot90(upright), "JPEG", exif=exif))
    assert image[:, :2].max() < 5
    assert image[:, -2:].min() > 250


def test_one_bit_images_are_averaged_not_picked():
    stripes = np.indices((64, 64))[0] % 2 == 0
    assert np.abs(decoded(saved(stripes)).astype(int) - 128).max() < 12


def declaring(side):
    """A PNG whose header claims a size, and whose pixels are not there."""
    data = saved(GREY)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not in a format"),
        (saved(COLOUR, "EPS"), "not in a format"),
        (saved(COLOUR)[:-60], "truncated"),
        (declaring(9000), "9000x9000, over the limit of 80,000,000"),
        (declaring(60_000), "over the limit of 80,000,000"),
        (saved(GREY.astype(np.float32), "TIFF"), "white is unknown"),
        (saved(GREY.astype(np.int32), "TIFF"), "white is unknown"),
    ],
    ids=range(8),
)
def test_the_cause_is_given(data, cause):
    with pytest.raises(UserError, match=cause):
        decoded(data)


def deep_png(values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", 8, 8, 16, {2: 4, 3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def deep_tiff(values, order="<", planes=False, packed=False, photometric=2):
    strips = [
        part.astype(f"{order}u2").tobytes() for part in (values.transpose(2, 0, 1) if planes else [values])
    ]
    strips = [zlib.compress(strip) if packed else strip for strip in strips]
    sizes = list(map(len, strips))
    tags = {256: [8], 257: [8], 258: [16], 259: [8 if packed else 1], 262: [photometric]}
    tags |= {273: np.cumsum([8, *sizes[:-1]]), 277: values.shape[2:], 278: [8], 279: sizes, 284: [1 + planes]}
    body, entries = b"".join(strips), b""
    for tag, numbers in tags.items():
        place = numbers[0] if len(numbers) == 1 else 8 + len(body)
        entries += struct.pack(f"{order}HHII", tag, 4, len(numbers), place)
        body += struct.pack(f"{order}{len(numbers)}I", *numbers)
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("white", [255, 1023, 4095, 65535])
def test_deep_colour_at_any_depth(white):
    values, opaque = np.rint(COLOUR / 255 * white), np.full((8, 8), 65535)
    coloured = [deep_png(values), *(deep_png(np.dstack([values, a])) for a in (opaque, opaque & white))]
    coloured += [deep_tiff(values, order, *how) for order in "<>" for how in ((), (True,), (False, True))]
    grey = [deep_png(np.dstack([values[..., 0], opaque])), deep_tiff(white - values[..., :1], photometric=0)]
    for files, wanted in ((coloured, COLOUR), (grey, np.dstack([GREY] * 3))):
        for data in files:
            with pytest.warns(UserWarning, match="lowest 8") if white < 65535 else nullcontext():
                np.testing.assert_array_equal(decoded(data), wanted)


def test_deep_colour_that_pillow_would_spoil_is_refused():
    np.testing.assert_array_equal(decoded(deep_tiff(COLOUR * np.uint16(257), "<", True, True)), COLOUR)
    jpeg = bytearray(saved(COLOUR, "JPEG2000"))
    np.testing.assert_array_equal(decoded(bytes(jpeg)), COLOUR)
    jpeg[jpeg.index(b"\xff\x4f\xff\x51") + 42] = 15
    for data in (deep_tiff(COLOUR, planes=True, packed=True), bytes(jpeg)):
        with pytest.raises(UserError, match="Save it as a PNG"):
            decoded(data)
