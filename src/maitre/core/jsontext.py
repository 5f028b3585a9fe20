"""JSON that may be anything, or not JSON at all."""

from typing import Any

import msgspec

MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_decode = msgspec.json.Decoder().decode


def decoded(data: bytes | msgspec.Raw) -> Any:
    """None in place of what is absent or malformed."""
    try:
        return _decode(data) if data else None
    except MALFORMED:
        return None
