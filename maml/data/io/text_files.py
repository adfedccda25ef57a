"""Read text that people typed, or saved from a spreadsheet."""

import logging
import math
import re
import unicodedata

from charset_normalizer import from_bytes

from maml.data.io.files import Reader, naming
from maml.errors import UserError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]

# Joiners stay, since they shape Persian, Indic scripts and emoji.
_LOOKALIKES = {
    **dict.fromkeys([0xA0, *range(0x2000, 0x200B), 0x202F, 0x205F], " "),
    **dict.fromkeys([0xAD, 0x200B, 0x200E, 0x200F, *range(0x202A, 0x202F), 0x2060, 0xFEFF], ""),
}

log = logging.getLogger(__name__)


def read_text(read: Reader, name: str) -> str:
    """The file's text, with Unix line ends, and spelt `as_typed`."""
    with naming(name):
        return as_typed(re.sub(r"\r\n?", "\n", decode_text(read(), name)))


def decode_text(data: bytes, name: str) -> str:
    # The library judges how much a text looks like a language, and a list of names does not. So it gets no
    # threshold and one byte to judge by, and the first encoding that is valid wins.
    match = from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise UserError("it is a workbook, or its text is in an unknown encoding. Save it as CSV in UTF-8.")
    if match.encoding == "cp1252":  # Nothing tells it from other code pages.
        log.warning("%s is not UTF-8, so it is read as Windows-1252 (Western European).", name)
    return str(match)


def as_typed(text: str) -> str:
    """One spelling for names that look alike: with composed accents, plain spaces and nothing invisible.

    macOS stores accents apart from their letters, and text that was pasted from the web brings the others.
    """
    return unicodedata.normalize("NFC", text if text.isascii() else text.translate(_LOOKALIKES))


def path_parts(text: str) -> list[str]:
    return [part for part in re.split(r"[\\/]", as_typed(text)) if part not in ("", ".", "..")]
