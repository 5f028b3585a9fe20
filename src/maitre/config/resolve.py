"""From what the file says to what it means: every provider with its queue, every queue with its rules."""

import os
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from maitre.config.schema import File, ProviderTable, QueueTable
from maitre.config.services import dialects_at
from maitre.config.tables import Mistake
from maitre.core.endpoints import is_self_hosted, normalise, parse_url
from maitre.core.errors import suggest
from maitre.core.provider import Provider

_METERED_DEFAULTS = {"slots": None, "warm": False}


class QueueConfig(Struct, frozen=True):
    name: str
    rules: QueueTable
    providers: tuple[Provider, ...] = ()
    endpoints: frozenset[str] = frozenset()


class Config(Struct, frozen=True):
    file: File
    folder: Path  # relative paths start here
    providers: dict[str, Provider]
    queues: dict[str, QueueConfig]

    @property
    def log_file(self) -> Path | None:
        written = self.file.server.log_file
        return _path(self.folder, written) if written else None


def resolve(file: File, folder: Path) -> Config:
    matched = _matches(file)
    endpoints = {name: normalise(table.base_url) for name, table in file.providers.items()}
    shared = {endpoints[name]: matched[name] for name in reversed(endpoints) if name in matched}
    providers = {}
    for name, endpoint in endpoints.items():
        queue = matched.get(endpoint) or matched.get(name)
        queue = queue or shared.setdefault(endpoint, endpoint if name in file.queues else name)
        providers[name] = _provider(name, file.providers[name], queue, folder)
    queues = {}
    for name in dict.fromkeys([*file.queues, *(provider.queue for provider in providers.values())]):
        members = tuple(provider for provider in providers.values() if provider.queue == name)
        urls = {entry for entry, queue in matched.items() if queue == name and "://" in entry}
        queues[name] = queue_config(file, name, members, urls)
    return Config(file, folder, providers, queues)


def queue_config(file: File, name: str, members: tuple[Provider, ...], endpoints: set[str]) -> QueueConfig:
    metered = members and not any(provider.self_hosted for provider in members)
    values: dict[str, Any] = (_METERED_DEFAULTS if metered else {}) | file.defaults | file.queues.get(name, {})
    reached = frozenset(endpoints | {normalise(provider.base_url) for provider in members})
    return QueueConfig(name, QueueTable(**values), members, reached)


def _matches(file: File) -> dict[str, str]:
    """The queue for each provider name and normalised endpoint that some queue matches."""
    matched: dict[str, str] = {}
    for queue, values in file.queues.items():
        for entry in values.get("match", (queue,)):
            if "://" in entry:
                try:
                    entry = normalise(parse_url(entry))
                except ValueError as error:
                    raise Mistake(str(error), "queues", queue, "match") from None
            elif entry not in file.providers and "match" in values:
                reason = f"there is no provider {entry!r}; {suggest(entry, file.providers)}"
                raise Mistake(reason, "queues", queue, "match")
            if matched.setdefault(entry, queue) != queue:
                raise Mistake(f"{entry!r} is already matched by queue {matched[entry]!r}", "queues", queue)
    return matched


def _provider(name: str, table: ProviderTable, queue: str, folder: Path) -> Provider:
    values = structs.asdict(table)
    values["self_hosted"] = is_self_hosted(table.base_url) if table.self_hosted is None else table.self_hosted
    values["dialects"] = table.dialects or dialects_at(table.base_url)
    values["api_key_file"] = table.api_key_file and str(_path(folder, table.api_key_file))
    return Provider(name=name, queue=queue, **values)


def _path(folder: Path, written: str) -> Path:
    return folder / os.path.expanduser(written)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
