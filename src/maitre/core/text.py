"""Text files as editors save them."""

import codecs
from pathlib import Path


def read_text(path: Path) -> str:
    """UTF-8 with or without a BOM, or UTF-16 with one; any line ending."""
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
