"""What a provider's answer means for the queue, and whether the call goes again."""

import random
import time

from msgspec import Struct

from maitre.dialects.refusals import Refusal, classify, retry_after, spent_for
from maitre.engine.attempt import Attempt

LONGEST_PAUSE = 900  # seconds; a call that is asked to wait longer gets the refusal itself
_LOADING_PAUSE = 0.5


class Next(Struct, frozen=True, gc=False):
    pause: float | None = None  # of the whole queue
    retry: bool = False
    counts: bool = True  # against the call's allowance of attempts
    alone: bool = False
    final: bool = False  # the client must not retry either


_NOTHING = Next()


def judge(attempt: Attempt, used: int, allowed: int, *, self_hosted: bool, pooled: bool) -> Next:
    """`used` includes this attempt. `pooled`: it may have shared a context pool with other calls."""
    headers, error = attempt.headers, attempt.reading.error
    if not attempt.failed:
        spent = spent_for(headers, time.time())
        return Next(min(spent, LONGEST_PAUSE)) if spent else _NOTHING
    kind = classify(attempt.status, headers, error)
    may_retry = used < allowed and not attempt.relayed
    if kind is Refusal.PERMANENT:
        return Next(final=True)
    if kind is Refusal.OTHER:
        # llama.cpp has no code of its own for a full pool: it fails every running call with a 500.
        if pooled and may_retry and error and error.get("code") == 500:
            return Next(retry=True, alone=True)
        return Next(final=used >= allowed and attempt.status >= 408)
    if self_hosted and attempt.status == 503 and error and error.get("type") == "unavailable_error":
        return Next(_LOADING_PAUSE, retry=True, counts=False)
    asked = retry_after(headers, error, time.time())
    if asked is None:
        asked = min(30, 0.5 * 2 ** min(used, 8)) * random.uniform(0.5, 1)
    retry = may_retry and asked <= LONGEST_PAUSE
    return Next(min(asked, LONGEST_PAUSE), retry, final=not retry)
