"""Ask chardet for a text file's encoding: first whether it is Unicode, and then which code page."""

import codecs
import re
from contextlib import suppress
from itertools import islice

from gpukmeans.utils.interrupts import deferred_interrupt

UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# The default. Latin-1 has a character for every byte, so text in any code page is written back
# unchanged.
WESTERN = ["cp1252", "iso8859-1"]
# Of 1,400 lists of up to 20 Western words and symbols, none scored this for a wrong code page. Nine
# in ten lists of up to four Russian words scored it for the right one.
_MIN_CONFIDENCE = 0.08
_MAX_WORDS, _SEARCHED_BYTES = 1000, 1 << 20  # these bound the time
_WORD = re.compile(rb"(?<![A-Za-z])[A-Za-z]*+[\x80-\xff][@-{}~\x80-\xff]*")  # that is not ASCII


def detect_encoding(content: bytes) -> str:
    with deferred_interrupt():
        import chardet  # a workbook, or a file whose encoding is given, does without it

    encodings, length = [*UNICODE, *WESTERN], len(content) or 1
    found = chardet.detect(
        content, max_bytes=length, include_encodings=encodings, no_match_encoding="iso8859-1"
    )
    if found["encoding"] is None:
        raise ValueError("it is not a text table, a workbook, a Parquet file or a .npy file")
    if (name := codecs.lookup(found["encoding"]).name) in UNICODE:
        return name
    # Among many numbers chardet takes any word for Thai or Chinese, so it gets the words alone.
    matches = islice(_WORD.finditer(content, 0, _SEARCHED_BYTES), _MAX_WORDS)
    words = b" ".join(dict.fromkeys(match[0] for match in matches))
    found = chardet.detect(words, encoding_era=chardet.EncodingEra.MODERN_WEB)
    if found["encoding"] and found["confidence"] >= _MIN_CONFIDENCE:
        page = codecs.lookup(found["encoding"]).name
        with suppress(UnicodeError):  # `--out` must be able to write the same bytes
            if page not in UNICODE and content.decode(page).encode(page) == content:
                return page
    return name


def display_name(encoding: str) -> str:
    return "Latin-1" if encoding == "iso8859-1" else encoding.replace("cp125", "Windows-125")
