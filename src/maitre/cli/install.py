"""`maitre install`: maitre's plugins for other programs."""

import json
import sys
from typing import Annotated

import typer

from maitre import integrations
from maitre.cli.agent_zero import agent_zero

app = typer.Typer(no_args_is_help=True, help="Add maitre's plugin to another program, or take it out.")
app.command()(agent_zero)


@app.command()
def pi(undo: Annotated[bool, typer.Option("--undo", help="Remove it.")] = False) -> None:
    """Add the extension to pi. Run it again after upgrading or moving maitre."""
    from maitre.config.pi import pi_folder

    folder = pi_folder() / "extensions" / "maitre"
    if undo:
        print(f"Removed {folder}." if integrations.remove(folder) else "The extension is not installed.")
        return
    integrations.place(folder, integrations.shipped("pi") | {"python.json": json.dumps(sys.executable).encode()})
    print(f"Installed {folder}. Start pi, or type /reload in it.")
