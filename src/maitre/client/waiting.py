"""Carrying out the retry policy: the deadline, the waits between tries, and the client-side queue."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from maitre.client.errors import DeadlineError, Error, SaturatedError
from maitre.client.policy import Declined, Dropped, Policy, State, Tries
from maitre.client.pools import Permits, Pool
from maitre.core.units import show_duration

T = TypeVar("T")
OnState = Callable[[State], object]
_REFUSALS_COME_WITHIN = 0.1  # seconds


class Line:
    """The client-side queue. Calls that were refused wait here in order, and only the first tries again.

    It limits no running call: the next one goes as soon as the first is not refused.
    """

    def __init__(self, size: int) -> None:
        if type(size) is not int or size < 1:
            raise ValueError(f"queue is a whole number from 1 up, or None; not {size!r}")
        self.waiting = 0
        self._size = size
        self._front = Permits(1)
        self._lock = threading.Lock()

    async def join(self, tell: OnState) -> None:
        """Wait to be first. The caller must then `leave`."""
        with self._lock:
            if self.waiting >= self._size:
                raise SaturatedError(f"The client-side queue is full, with {self._size} calls", "queue_full", 429)
            position = self.waiting = self.waiting + 1
        try:
            if position > 1:
                tell(State("queued", position, reason="client-side queue"))
            await Pool(self._front).__aenter__()
        except BaseException:
            self._count_out()
            raise

    def leave(self) -> None:
        self._count_out()
        self._front.give_back()

    def _count_out(self) -> None:
        with self._lock:
            self.waiting -= 1


class Wait:
    """One call, from its first try to the end of its reply."""

    def __init__(self, policy: Policy, line: Line | None = None, on_state: OnState | None = None) -> None:
        self._deadline = policy.deadline
        self._tries = Tries(policy)
        self._line = line
        self._on_state = on_state
        self._state: State | None = None
        self._first = False  # in the line
        self._began = time.monotonic()

    @property
    def watched(self) -> bool:
        return self._on_state is not None

    def tell(self, state: State) -> None:
        if state != self._state:
            self._state = state
            if self._on_state:
                self._on_state(state)

    @contextlib.asynccontextmanager
    async def in_time(self) -> AsyncIterator[None]:
        limit = asyncio.timeout(self._deadline and self._began + self._deadline - time.monotonic())
        try:
            async with limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            where = f" (it was {self._state})" if self._state else ""
            message = f"The deadline of {show_duration(self._deadline or 0)} passed{where}"
            raise DeadlineError(message, "deadline") from None

    async def run(self, attempt: Callable[[], Awaitable[T]], failure: Declined | Dropped | None = None) -> T:
        """Try until `attempt` raises neither `Declined` nor `Dropped`. A final one is the error's cause."""
        try:
            async with self.in_time():
                if self._line and self._line.waiting and not failure:
                    await self._join()
                while True:
                    if failure:
                        await self._pause(failure)
                    leaving = asyncio.get_running_loop().call_later(_REFUSALS_COME_WITHIN, self._leave)
                    try:
                        return await attempt()
                    except (Declined, Dropped) as caught:
                        failure = caught
                    finally:
                        leaving.cancel()
        finally:
            self._leave()

    async def _pause(self, failure: Declined | Dropped) -> None:
        now = time.monotonic()
        step = self._tries.after(failure, now - self._began, time.time())
        if isinstance(step, Error):
            raise step from failure
        if isinstance(failure, Declined):
            await self._join()
        left = max(0, now + (step.delay or 0) - time.monotonic())
        self.tell(State("retrying", delay=left, reason=step.reason))
        await asyncio.sleep(left)

    async def _join(self) -> None:
        if self._line and not self._first:
            await self._line.join(self.tell)
            self._first = True

    def _leave(self) -> None:
        if self._line and self._first:
            self._first = False
            self._line.leave()
