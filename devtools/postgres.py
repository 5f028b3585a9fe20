"""A PostgreSQL server of one's own, on a free loopback port and in a scratch folder."""

import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from devtools.processes import free_port, scratch_folder
from devtools.programs import program

_USER = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root


def postgres_programs() -> Path:
    """Debian keeps them off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return (debian[-1] if debian else program("initdb")).parent


class Postgres:
    def __init__(self, folder: Path) -> None:
        self._programs = postgres_programs()
        self._folder = folder
        self._port = free_port()
        if _USER:
            shutil.chown(folder, _USER)
        self._run("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync", "data")
        self.start()
        self._ask("CREATE ROLE maitre LOGIN")

    def start(self) -> None:
        options = f"-h 127.0.0.1 -p {self._port} -k '' -N 300"
        self._run("pg_ctl", "start", "--pgdata=data", "--log=postgres.log", "--wait", "-o", options)

    def stop(self) -> None:
        """As a crash would."""
        if (self._folder / "data" / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--pgdata=data", "--mode=immediate")

    def database(self) -> str:
        """The URL of a new, empty database. Its owner is no superuser, so row-level security can apply to it."""
        name = "maitre_" + secrets.token_hex(4)
        self._ask(f"CREATE DATABASE {name} OWNER maitre")
        return f"postgresql://maitre@127.0.0.1:{self._port}/{name}"

    def _ask(self, statement: str) -> None:
        self._run("psql", "-X", f"postgresql://postgres@127.0.0.1:{self._port}/postgres", "-c", statement)

    def _run(self, name: str, *arguments: str) -> None:
        command = [str(self._programs / name), *arguments]
        done = subprocess.run(command, cwd=self._folder, user=_USER, env={"LC_ALL": "C"}, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"{name} failed:\n{(done.stdout + done.stderr).decode(errors='replace')}")


@contextmanager
def postgres() -> Iterator[Postgres]:
    with scratch_folder() as folder:
        server = Postgres(folder)
        try:
            yield server
        finally:
            server.stop()
