"""`python -m devtools.references` writes docs/commands.md from the commands, and docs/config.md's tables of keys."""

import ast
import contextlib
import inspect
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from msgspec import NODEFAULT, Struct, structs

from maitre import cli
from maitre.config import schema
from maitre.config.tables import Parser, parsers_of
from maitre.core.labels import PRIORITIES

DOCS = Path(__file__).parent.parent / "docs"
_TABLE = re.compile(r"(<!-- make docs: (.+?) from ([\w ]+) -->\n)(?:\|.*\n)*")
_UNITS = {"GB": 2**30, "MB": 2**20, "d": 86400, "h": 3600, "m": 60, "s": 1}
_INTRODUCTION = """<!-- make docs writes this page from the commands' own help. -->
# Commands

An error is one line on standard error, with a non-zero exit. `--help` works after every command.
`maitre --install-completion` sets up completion for bash, zsh or fish. In zsh, a session's first Tab only loads it.
"""


class Undocumented(Exception):
    pass


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    config = DOCS / "config.md"
    return {DOCS / "commands.md": commands_page(), config: config_page(config.read_text(), inspect.getsource(schema))}


def root_command() -> Any:
    return typer.main.get_command(cli.application())


def commands_page() -> str:
    (_, root), *found = _commands("maitre", root_command())
    index = [
        f"| [`{name.partition(' ')[2]}`](#{name.replace(' ', '-')}) | {_cell(_help(name, command).splitlines()[0])} |"
        for name, command in found
        if name.count(" ") == 1
    ]
    parts = [_INTRODUCTION, "\n".join(["| Command | What it does |", "| --- | --- |", *index, ""]), _parameters(root)]
    for name, command in found:
        words = [_spelling(each) for each in command.params if each.param_type_name == "argument"]
        words += ["COMMAND"] if hasattr(command, "commands") and not command.invoke_without_command else []
        usage = f"    {' '.join([name, *words])}\n" if words else ""
        parts += [f"{'#' * (name.count(' ') + 1)} {name}\n", _help(name, command) + "\n", usage, _parameters(command)]
    return "\n".join(filter(None, parts))


def _commands(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    yield name, command
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        if not inner.hidden:
            yield from _commands(f"{name} {word}", inner)


def _help(name: str, command: Any) -> str:
    if not command.help:
        raise Undocumented(f"`{name}` needs a docstring")
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in command.help.split("\n\n"))


def _parameters(command: Any) -> str:
    rows = []
    for each in command.params:
        if not each.hidden and (each.help or each.param_type_name == "option"):
            notes = [each.help, each.envvar and f"Or set `{each.envvar}`."]
            notes += ["Required."] if each.required and each.param_type_name == "option" else []
            notes += [f"Default: `{each.default}`."] if each.default and "Default" not in (each.help or "") else []
            rows.append(f"| `{_cell(_spelling(each))}` | {_cell(' '.join(filter(None, notes)))} |")
    return "\n".join(["| Takes | Meaning |", "| --- | --- |", *rows, ""]) if rows else ""


def _spelling(parameter: Any) -> str:
    value: str = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "option":
        return ", ".join(parameter.opts + parameter.secondary_opts) + ("" if parameter.is_flag else f" {value}")
    value += "…" if parameter.nargs == -1 and not parameter.metavar else ""
    return value if parameter.required or value.startswith("[") else f"[{value}]"


def config_page(page: str, source: str) -> str:
    """The page with a fresh table under each mark. `source` is the schema's, which has a text under each key."""
    meanings = _meanings(source)
    if missing := meanings.keys() - {name for mark in _TABLE.finditer(page) for name in mark[3].split()}:
        raise Undocumented(f"docs/config.md needs a line `<!-- make docs: TITLE from {min(missing)} -->`")

    def table(mark: re.Match[str]) -> str:
        rows = [_row(getattr(schema, name), *key) for name in mark[3].split() for key in meanings[name].items()]
        return "\n".join([f"{mark[1]}| {mark[2]} | Default | Meaning |", "| --- | --- | --- |", *rows, ""])

    return _TABLE.sub(table, page)


def _meanings(source: str) -> dict[str, dict[str, str]]:
    meanings: dict[str, dict[str, str]] = {}
    for shape in (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)):
        for pair in itertools.pairwise([*shape.body, None]):
            match pair:
                case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))) if text.strip():
                    meanings.setdefault(shape.name, {})[key] = " ".join(text.split())
                case ast.AnnAssign(target=ast.Name(key)), _:
                    raise Undocumented(f"{shape.name}.{key} in config/schema.py needs a docstring under it")
    return meanings


def _row(shape: type[Struct], key: str, text: str) -> str:
    meaning, _, default = text.partition(" Default: ")
    [field] = [field for field in structs.fields(shape) if field.name == key]
    default = default or ("Required" if field.required else _written(field.default, parsers_of(shape)[key]))
    return f"| `{key}` | {_cell(default)} | {_cell(meaning)} |"


def _written(default: Any, parse: Parser[Any]) -> str:
    """The default as one would write it: the first spelling that the key's own parser reads as that value."""
    if default is NODEFAULT or isinstance(default, Struct):  # a table
        return ""
    spellings: list[object] = ["auto"] if default is None else []
    if type(default) is int:
        spellings += PRIORITIES
        spellings += [f"{default // size}{unit}" for unit, size in _UNITS.items() if default and not default % size]
    if isinstance(default, tuple):
        spellings += [list(default), ":".join(map(str, default))]
    for spelling in [*spellings, default]:
        with contextlib.suppress(ValueError):
            if parse(spelling) == default:
                return f"`{json.dumps(spelling)}`"
    if default is not None:
        raise Undocumented(f"No spelling of the default {default!r} was found; end its docstring with `Default: …`")
    return "None"


def _cell(text: str) -> str:
    return " ".join(text.split()).removesuffix(".").replace("|", r"\|")


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
