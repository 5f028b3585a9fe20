"""Days and times as the ledger writes them: always UTC."""

import functools
import time
from datetime import UTC, date, datetime, timedelta

_DAY_MS = 86_400_000


def now_ms() -> int:
    return time.time_ns() // 10**6


def day_of(milliseconds: int) -> str:
    return _day(milliseconds // _DAY_MS)


def time_of(milliseconds: int) -> str:
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def milliseconds_of(moment: datetime) -> int:
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)


@functools.lru_cache(maxsize=8)
def _day(number: int) -> str:
    return str(date(1970, 1, 1) + timedelta(number))
