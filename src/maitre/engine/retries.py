"""A call's allowance of attempts: what each answer means for the queue, and whether the call goes again."""

import random
import time

from msgspec import Struct

from maitre.core.provider import Provider
from maitre.dialects.refusals import Refusal, classify, retry_after, spent_for
from maitre.engine.attempt import Attempt
from maitre.scheduling.messages import Pause

LONGEST_PAUSE = 900  # seconds; a call that is asked to wait longer gets the refusal itself
_LOADING_PAUSE = 0.5


class Next(Struct, frozen=True, gc=False):
    pause: Pause | None = None  # of the whole queue
    retry: bool = False
    loading: bool = False
    alone: bool = False  # it goes again with the whole context pool
    final: bool = False  # the client must not retry either


NOTHING = Next()


class Allowance:
    __slots__ = ("_alone", "_loading_since", "_own", "_provider", "_tried")

    def __init__(self, provider: Provider, tried: int) -> None:
        """`tried`: the times that the client has sent the call before."""
        self._provider = provider
        self._tried = tried
        self._own = 0  # retries by maitre
        self._alone = False
        self._loading_since: float | None = None

    @property
    def spent(self) -> bool:
        """Whether a client's own retry could pass the allowance. It cannot know of maitre's."""
        return self._own > 0 or self._is_last

    @property
    def _is_last(self) -> bool:
        return self._tried + self._own + 1 >= self._provider.max_attempts

    def judge(self, attempt: Attempt, *, pooled: bool) -> Next:
        """`pooled`: the call may have shared a context pool with others."""
        headers, error = attempt.headers, attempt.reading.error or {}
        if not attempt.failed:
            spent = spent_for(headers, time.time())
            return Next(Pause(min(spent, LONGEST_PAUSE))) if spent else NOTHING
        kind = classify(attempt.status, headers, error)
        may_retry = not self._is_last and not attempt.relayed
        if kind is Refusal.PERMANENT:
            return Next(final=True)
        if kind is Refusal.OTHER:
            # llama.cpp has no code of its own for a full pool: it fails every running call with a 500.
            if pooled and may_retry and not self._alone and error.get("code") == 500:
                self._own, self._alone = self._own + 1, True
                return Next(retry=True, alone=True)
            return Next(final=self.spent and attempt.status >= 408)
        if attempt.status == 503 and error.get("type") == "unavailable_error" and self._waits_for_loading():
            return Next(Pause(_LOADING_PAUSE), retry=True, loading=True)
        asked = retry_after(headers, error, time.time())
        guessed = min(30, 2 ** min(self._tried + self._own, 5)) * random.uniform(0.5, 1)
        retry = may_retry and (asked or 0) <= LONGEST_PAUSE
        self._own += retry
        pause = Pause(guessed) if asked is None else Pause(min(asked, LONGEST_PAUSE), replaces=True)
        return Next(pause, retry, final=not retry)

    def _waits_for_loading(self) -> bool:
        """A server that is loading its model uses up no attempts, for as long as its provider's timeout."""
        self._loading_since = self._loading_since or time.monotonic()
        return self._provider.self_hosted and time.monotonic() - self._loading_since < self._provider.timeout
