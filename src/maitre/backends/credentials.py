"""A provider's key: where it is kept, and the headers that carry it."""

import os
from pathlib import Path

from maitre.core.endpoints import host_of
from maitre.core.errors import CallError
from maitre.core.provider import Dialect, Provider
from maitre.core.text import read_text

Headers = list[tuple[str, str]]


def provider_key(provider: Provider) -> str:
    """Read at each use, so that a replaced key file takes effect at once."""
    if provider.api_key_env:
        key, place = os.environ.get(provider.api_key_env, ""), f"the variable {provider.api_key_env}"
        fix = "set it where maitre starts, and restart maitre"
    else:
        place, fix = f"the file {provider.api_key_file}", "put the key in it"
        try:
            key = read_text(Path(provider.api_key_file or ""))
        except (OSError, UnicodeError) as error:
            key, fix = "", str(error)
    key = key.strip()
    if not key or not (key.isascii() and key.isprintable()):
        state = "holds more than a key" if key else "is missing or empty"
        raise CallError("unauthorized", f"Provider {provider.name!r} has no key: {place} {state}; {fix}", final=True)
    return key


def key_headers(provider: Provider, dialect: Dialect, clients_own: Headers) -> Headers:
    if not provider.has_key:
        return clients_own
    key = provider_key(provider)
    bearer = ("Authorization", f"Bearer {key}")
    if dialect != "anthropic":
        return [bearer]
    if host_of(provider.base_url) == "api.anthropic.com":
        return [("x-api-key", key)]
    return [bearer, ("x-api-key", key)]  # other servers of this dialect read one or the other
