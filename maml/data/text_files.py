"""Read text that people typed, or saved from a spreadsheet."""

import codecs
import csv
import io
import logging
import re
import unicodedata

from maml.data.files import Files
from maml.errors import UserError

MAX_TEXT_BYTES = 500_000_000
DELIMITERS = (",", ";", "\t", "|")

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)

log = logging.getLogger(__name__)


def read_text(files: Files, name: str) -> str:
    """The file's text, with Unix line ends and composed accents."""
    try:
        data = files[name](MAX_TEXT_BYTES)
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise UserError("it is a workbook or an archive under another name. Save it as CSV.")
    except UserError as error:
        raise UserError(f"{name} cannot be used: {error}") from error
    return composed(decode_text(data, name))


def decode_text(data: bytes, name: str) -> str:
    """The text of the file `name`, however it was saved, with Unix line ends."""
    try:
        text = _decode(data, name)
    except UnicodeError as error:
        raise UserError(f"{name} is not text, or is damaged ({error}). Save it as UTF-8.") from error
    # Files that were joined have a byte-order mark at each seam, and DOS ends a file with Ctrl-Z.
    return re.sub(r"\r\n?", "\n", text).replace("\ufeff", "").removesuffix("\x1a")


def split_rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row that is not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"line {line} cannot be read ({error}). Is a quotation mark left open?") from error
    return rows


def composed(text: str) -> str:
    """macOS stores accents apart from their letters, and a keyboard does not."""
    return unicodedata.normalize("NFC", text)


def path_parts(text: str) -> list[str]:
    return [part for part in re.split(r"[\\/]", composed(text)) if part not in ("", ".", "..")]


def _decode(data: bytes, name: str) -> str:
    for marks, encoding in _MARKS:
        if data.startswith(marks):
            return data.decode(encoding)
    if b"\0" in data:
        if data.count(0) < len(data) / 10:
            raise UserError(
                f"{name} cannot be used: it holds NUL bytes, so it is damaged or not text. "
                "Save it again as UTF-8."
            )
        # UTF-16 without its mark. The zeros are mostly the high halves of ASCII characters.
        return data.decode("utf-16-le" if data[1::2].count(0) >= data[::2].count(0) else "utf-16-be")
    try:
        return data.decode()
    except UnicodeDecodeError:
        log.warning("%s is not UTF-8, so it is read as Windows-1252 (Western European).", name)
        return data.decode("cp1252")
