"""A provider, with every default filled in."""

from typing import Literal

from msgspec import Struct

Dialect = Literal["openai", "anthropic", "ollama"]
DIALECTS: tuple[Dialect, ...] = ("openai", "anthropic", "ollama")


class Provider(Struct, frozen=True):
    name: str
    base_url: str
    queue: str
    self_hosted: bool
    dialects: tuple[str, ...] = DIALECTS
    models: tuple[str, ...] | None = None  # patterns; None: what it lists
    api_key_env: str | None = None
    api_key_file: str | None = None
    max_attempts: int = 3
    timeout: float = 600
    stream_usage: bool = True
    default_max_tokens: int = 16384

    @property
    def has_key(self) -> bool:
        """Whether maitre holds its key. If not, the client's own is passed on."""
        return bool(self.api_key_env or self.api_key_file)
