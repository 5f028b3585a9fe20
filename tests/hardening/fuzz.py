"""Inputs for the fuzz tests: sound ones with a few parts replaced. `FUZZ=20` runs twenty times as many, at random."""

import contextlib
import json
import os

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

_TIMES = int(os.environ.get("FUZZ", 1))
_AWKWARD = [
    "",
    " ",
    "0",
    "-1",
    "1e999",
    "nan",
    "inf",
    "9" * 5000,
    "²",
    "٣",
    "\0",
    "\x1b[2J",
    "\r\n",
    "\ud800",
    "\ufeff",
]
_AWKWARD += [
    "*",
    "[",
    "%",
    "%ff",
    "/",
    "..",
    "~nobody-here/",
    "a" * 300,
    "http://[",
    "http://a:b",
    "#",
    "#/a",
    "(",
    "{}",
]
_AWKWARD += ["a{99999999999}", "1s", "0001-01-01T00:00:00+23:00", "Thu, 01 Jan 99999 00:00:00 GMT", "true", "auto"]

texts = st.sampled_from(_AWKWARD) | st.text(max_size=12)
numbers = st.sampled_from([0, -1, 1, 0.5, 2**31, 2**63, 2**64, 10**400, 1e308, 1e-320, float("nan"), float("inf")])
_scalars = st.none() | st.booleans() | numbers | texts
values = (
    _scalars
    | st.lists(_scalars | st.sampled_from([[], {}]), max_size=2)
    | st.dictionaries(texts, _scalars | st.sampled_from([[], {}]), max_size=2)
)


def fuzz(*, examples=150, **strategies):
    """A test that hangs fails by pytest's timeout; no example has a deadline of its own."""
    chosen = settings(
        max_examples=examples * _TIMES,
        derandomize=_TIMES == 1,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: chosen(given(**strategies)(test))


@contextlib.contextmanager
def or_refused(kind):
    """The block ends, or raises the parser's own error with a message. Any other error fails the test."""
    try:
        yield
    except kind as error:
        assert str(error)


def _places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _places(item, (*path, key))


def _replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    if new is ... and len(path) == 1:
        del copy[path[0]]
    else:
        copy[path[0]] = _replaced(value[path[0]], path[1:], new)
    return copy


@st.composite
def altered(draw, *sound):
    """One of these JSON values, with up to three of its parts replaced or left out."""
    value = draw(st.sampled_from(sound))
    for _ in range(draw(st.integers(1, 3))):
        path = draw(st.sampled_from(list(_places(value))[::-1]))
        value = _replaced(value, path, draw(values | st.just(...) if path else values))
    return value


@st.composite
def damaged(draw, sound):
    """Bytes with a stretch cut out or overwritten."""
    data = draw(sound)
    start = draw(st.integers(0, len(data)))
    patch = st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b"\r", b",", b"\xff", b"\\u", b"[" * 5000])
    return data[:start] + draw(patch) + data[start + draw(st.sampled_from([0, 1, 5, len(data)])) :]


def as_json(*sound):
    whole = altered(*sound).map(lambda value: json.dumps(value).encode())
    return st.one_of(whole, whole.map(bytes), damaged(whole))
