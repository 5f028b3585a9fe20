"""When the process stops: on request, or, if it was started on demand, once nobody needs it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

_FIRST_CLIENT = 10  # seconds for the client that started it to connect


class Lifetime:
    def __init__(self, idle_exit: Callable[[], float], *, on_demand: bool) -> None:
        self.stopping = asyncio.Event()
        self.drained = asyncio.Event()
        self._idle_exit = idle_exit
        self._resident = not on_demand
        self._clients = self._work = 0
        self._timer: asyncio.TimerHandle | None = None
        self._review(_FIRST_CLIENT)

    def stop(self) -> None:
        """Stop once the work in hand is done. Asked again, stop now."""
        if self.stopping.is_set() or not self._work:
            self.drained.set()
        self.stopping.set()

    def stay(self) -> None:
        """A plain HTTP client could not start it again."""
        self._resident = True

    @contextlib.contextmanager
    def client(self) -> Iterator[None]:
        self._clients += 1
        self._review()
        try:
            yield
        finally:
            self._clients -= 1
            self._review()

    def begin_work(self) -> None:
        self._work += 1
        if self._timer:
            self._review()

    def end_work(self) -> None:
        self._work -= 1
        if self.stopping.is_set() and not self._work:
            self.drained.set()
        elif not self._resident:
            self._review()

    def _review(self, at_least: float = 0) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not (self._resident or self._clients or self._work or self.stopping.is_set()):
            self._timer = asyncio.get_running_loop().call_later(max(at_least, self._idle_exit()), self.stop)
