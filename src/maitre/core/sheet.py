"""Tables as people save them: any usual delimiter and encoding, with titles and blank rows around them."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from maitre.core.text import read_text

MAX_SIZE = 256 * 2**20
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # rows


@dataclass(frozen=True)
class Sheet:
    header: list[str]  # as `column_name` spells them
    rows: list[tuple[int, list[str]]]  # each with its line number, and as wide as the header
    delimiter: str


def column_name(text: str) -> str:
    """`Cost (USD)` and `cost_usd` are one name."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text).lower()))


def read_sheet(path: Path, is_header: Callable[[list[str]], bool]) -> Sheet | None:
    """The table under the first row that passes for its header, if one does. Raises `ValueError` for a broken file."""
    text = _text(path)
    for delimiter in _DELIMITERS:
        rows = _rows(text, delimiter)
        try:
            candidates = ([*map(column_name, cells)] for _, cells in itertools.islice(rows, _HEADER_WITHIN))
            header = next(filter(is_header, candidates), None)
        except ValueError:  # quotes make no sense under the wrong delimiter
            continue
        if header:
            return Sheet(header, list(_body(rows, header)), delimiter)
    return None


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_SIZE:
        raise ValueError("it is above 256 MB")
    try:
        text = read_text(path)
    except UnicodeDecodeError:
        text = path.read_bytes().decode("cp1252", errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    if text.startswith(("PK\x03\x04", "%PDF")) or "\0" in text.rstrip("\0"):
        raise ValueError("it is not a text file; save it as CSV")
    return text.rstrip("\0\x1a")


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text + "\n\0"), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if cells and cells[-1].endswith("\n\0"):  # the mark after the end was swallowed
                raise ValueError("it ends inside a quoted value, so it is cut short or has a stray quote")
            if any(cells := [cell.strip().strip("\0\ufeff\u200b") for cell in cells]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from None


def _body(rows: Iterator[tuple[int, list[str]]], header: list[str]) -> Iterator[tuple[int, list[str]]]:
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise ValueError(f"line {line} has more values than the header; is a comma in a value not in quotes?")
        if [*map(column_name, cells[:3])] != header[:3]:  # two exports that were joined repeat the header
            yield line, (cells + [""] * len(header))[: len(header)]
