"""`maitre run`."""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from maitre.cli.output import Caller, Priority, begin, printable, warn

app = typer.Typer()


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND")],
    caller: Caller = None,
    priority: Priority = None,
) -> None:
    """Run a command with its OpenAI, Anthropic and Ollama clients pointed at maitre."""
    from maitre.client.api import Api
    from maitre.client.keeper import leave_keeper

    if (program := shutil.which(command[0])) is None:
        found = "/" in command[0] and Path(command[0]).exists()
        warn(f"{command[0]}: {'cannot be run' if found else 'command not found'}")
        raise typer.Exit(126 if found else 127)
    this = begin(f"run:{printable(Path(program).name)[:100]}", caller=caller, priority=priority)
    dialects = Api(this.address).call("GET", "/maitre/status")["dialects"]
    if not dialects:
        warn("No provider is configured, so the command's calls do not pass maitre. See `maitre init`")
    if this.connection and this.reattach:
        leave_keeper(this.connection, this.reattach)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    sys.stdout.flush()
    os.execve(program, command, this.environment(dialects))
