"""A hub on a free loopback port."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from devtools.processes import Start, answers, free_port, running, spawned
from devtools.servers import MAITRE, Server, at_home


@contextmanager
def hub_at(
    home: Path, *args: str, database: str | None = None, port: int = 0, start: Start = spawned
) -> Iterator[Server]:
    port = port or free_port()
    command = [*MAITRE, "hub", "--listen", f"127.0.0.1:{port}", *args]
    environment = at_home(home, MAITRE_HUB_DATABASE=database or "")
    with running(command, home, lambda: answers(port, "/health"), environment, start) as process:
        yield Server(f"http://127.0.0.1:{port}", process, home)
