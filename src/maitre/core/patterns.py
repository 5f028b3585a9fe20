"""Patterns for names: `*` is any text, `?` one character, and everything else stands for itself."""

from fnmatch import fnmatchcase


def as_glob(pattern: str) -> str:
    """The same pattern for `fnmatch` and for SQL's GLOB, to which a bracket is special."""
    return pattern.replace("[", "[[]")


def is_literal(pattern: str) -> bool:
    return "*" not in pattern and "?" not in pattern


def matches(pattern: str, name: str) -> bool:
    return pattern == name if is_literal(pattern) else fnmatchcase(name, as_glob(pattern))
