"""Reading the config from disk, and noticing when it changes."""

import asyncio
import tomllib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs

from maitre.config.resolve import Config, resolve
from maitre.config.schema import SCHEMA_VERSION, File, ProviderTable
from maitre.config.tables import ConfigError, Mistake, table
from maitre.core.home import stamp
from maitre.core.text import read_text

_POLL = 0.2  # seconds; polled, because a watcher on the folder would also wake for every database write


@dataclass(frozen=True)
class Source:
    """The file, and the flags that go over it."""

    path: Path
    upstream: str | None = None
    listen: tuple[str, int] | None = None

    def read(self) -> str:
        """The file's text. A missing file is an empty one."""
        try:
            return read_text(self.path)
        except FileNotFoundError:
            return ""
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"{self.path}: cannot be read: {error}") from None

    def parse(self, text: str) -> Config:
        try:
            return resolve(self._with_flags(_checked(tomllib.loads(text))), self.path.parent)
        except (Mistake, tomllib.TOMLDecodeError, RecursionError) as error:
            raise ConfigError(f"{self.path}: {error}") from None

    def stamp(self) -> object:
        try:
            return stamp(self.path)
        except OSError as error:
            return error.errno

    async def changes(self, seen: object) -> AsyncIterator[None]:
        """Yield whenever the file has changed and then stayed the same for a moment."""
        last = seen
        while True:
            await asyncio.sleep(_POLL)
            last, before = self.stamp(), last
            if last == before != seen:
                seen = last
                yield

    def _with_flags(self, file: File) -> File:
        if self.listen:
            file = structs.replace(file, server=structs.replace(file.server, listen=self.listen))
        if self.upstream:
            known = file.providers.get("upstream", ProviderTable(self.upstream))
            upstream = structs.replace(known, base_url=self.upstream)
            file = structs.replace(file, providers=file.providers | {"upstream": upstream})
        return file


def _checked(raw: dict[str, Any]) -> File:
    version = raw.get("schema_version")
    if isinstance(version, int) and version > SCHEMA_VERSION:
        reason = f"{version} is newer than this maitre reads ({SCHEMA_VERSION}); upgrade maitre"
        raise Mistake(reason, "schema_version")
    return table(File)(raw)
