"""Run a server as a child process: pick its port, wait until it is ready, and always stop it."""

import contextlib
import http.client
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

START_TIMEOUT = 90
STOP_TIMEOUT = 10
LOG_NAME = "output.log"


def free_port(preferred: int = 0) -> int:
    """Return a loopback port that nothing listens on: `preferred`, if possible."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def answers(port: int, path: str) -> bool:
    """Does a GET of `path` on this loopback port give 200?"""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except (ConnectionError, TimeoutError):
            return False


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="maitre-") as folder:
        yield Path(folder)


Environment = Mapping[str, str] | None
Start = Callable[[Sequence[str | Path], Path, Environment, Path], subprocess.Popen[bytes]]


def spawned(command: Sequence[str | Path], home: Path, env: Environment, log: Path) -> subprocess.Popen[bytes]:
    with log.open("ab") as output:
        return subprocess.Popen(command, cwd=home, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)


@contextlib.contextmanager
def running(
    command: Sequence[str | Path],
    home: Path,
    ready: Callable[[], bool],
    env: Environment = None,
    start: Start = spawned,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` in the folder `home`, which also gets its output, and yield once it is `ready`."""
    log = home / LOG_NAME
    process = start(command, home, env, log)
    try:
        deadline = time.monotonic() + START_TIMEOUT
        while not ready():
            if process.poll() is not None or time.monotonic() > deadline:
                problem = "timed out" if process.returncode is None else f"exited with {process.returncode}"
                last_words = log.read_text(errors="replace")[-4000:]
                raise RuntimeError(f"{' '.join(map(str, command))} {problem} while starting:\n{last_words}")
            time.sleep(0.01)
        yield process
    finally:
        stop(process)


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ask the process to stop; then kill it, and any worker that it left behind."""
    if process.poll() is not None:
        return
    workers = []
    with contextlib.suppress(psutil.NoSuchProcess):
        workers = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_TIMEOUT)
    finally:  # also on a second Ctrl-C
        process.kill()
        process.wait()
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
