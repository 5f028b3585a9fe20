"""The commands. Each module imports what is heavy only when its command runs."""

import sys
from typing import Annotated

import typer

from maitre import __version__
from maitre.cli import ask, bench, budget, daemon, init, keys, run, serve, service, spend, status
from maitre.cli.output import printable
from maitre.core.errors import MaitreError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for group in (serve, run, init, ask, status, daemon, bench):
    app.add_typer(group.app)
app.add_typer(spend.app, name="spend")
app.add_typer(budget.app, name="budget")
app.add_typer(keys.app, name="keys")
app.add_typer(service.app, name="service")


def _version(asked: bool) -> None:
    if asked:
        print(f"maitre {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    """One queue for every LLM call."""


def main() -> None:
    try:
        sys.exit(app(prog_name="maitre", standalone_mode=False))
    except (MaitreError, OSError) as error:
        sys.exit(f"maitre: {printable(str(error))}")
    except typer.Abort:
        sys.exit(130)
    except typer.TyperException as error:
        message = error.format_message()
        print(message if message.startswith("Usage:") else f"maitre: {printable(message)}", file=sys.stderr)
        sys.exit(error.exit_code)
