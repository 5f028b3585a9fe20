"""What well-known services speak, so that their providers need only a base URL."""

from msgspec import Struct

from maitre.core.endpoints import host_of
from maitre.core.provider import DIALECTS


class Service(Struct, frozen=True):
    name: str
    base_url: str
    key_variable: str
    dialects: tuple[str, ...] = ("openai",)


SERVICES = (
    Service("openai", "https://api.openai.com/v1", "OPENAI_API_KEY"),
    Service("anthropic", "https://api.anthropic.com/v1", "ANTHROPIC_API_KEY", ("anthropic", "openai")),
    Service("gemini", "https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    Service("openrouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", ("openai", "anthropic")),
    Service("groq", "https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    Service("deepseek", "https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
)


def dialects_at(base_url: str) -> tuple[str, ...]:
    if base_url.removesuffix("/v1").endswith("/anthropic"):
        return ("anthropic",)
    host = host_of(base_url)
    return next((service.dialects for service in SERVICES if host_of(service.base_url) == host), DIALECTS)
