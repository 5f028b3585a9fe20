"""`maitre keys`. It edits the state folder, and a running gateway follows at once."""

from typing import TYPE_CHECKING, Annotated

import typer

from maitre.cli.output import JsonFlag, checked, print_json, print_table, priority_name
from maitre.core.home import Home
from maitre.core.labels import parse_name, parse_priority

if TYPE_CHECKING:
    from maitre.store.keys import Key

app = typer.Typer(no_args_is_help=True, help="Add, list and revoke maitre's own keys.")


@app.command()
def add(
    caller: Annotated[str, typer.Argument(help="Who pays for this key's calls, such as agent:review.")],
    max_priority: Annotated[str, typer.Option(help="The most urgent priority it may use.")] = "interactive",
    admin: Annotated[bool, typer.Option("--admin", help="It may see and change everyone's calls.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a key and print it, once. From the first key on, every client needs one."""
    from maitre.store.keys import add_key

    most_urgent = checked("--max-priority", parse_priority, max_priority)
    key, secret = add_key(Home.find(), checked("CALLER", parse_name, caller), most_urgent, admin=admin)
    if as_json:
        print_json(_shown(key) | {"key": secret})
        return
    print(secret)
    typer.echo(f"Key {key.id} for {key.caller}. It is not shown again. Every client now needs a key.", err=True)


@app.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List the live keys that `keys add` made."""
    from maitre.store.keys import read_keys

    keys = [key for key in read_keys(Home.find()) if not key.revoked]
    if as_json:
        print_json([_shown(key) for key in keys])
    elif keys:
        rows = [(k.id, k.caller, priority_name(k.max_priority), "yes" if k.admin else "no", k.created) for k in keys]
        print_table(("ID", "CALLER", "MAX PRIORITY", "ADMIN", "CREATED"), rows)
    else:
        print("No keys. `maitre keys add CALLER` makes one.")


@app.command()
def revoke(
    name: Annotated[str, typer.Argument(metavar="ID", help="A key's id, or a caller for all its keys.")],
    as_json: JsonFlag = False,
) -> None:
    """Revoke a key. Its calls in hand finish."""
    from maitre.store.keys import read_keys, revoke_keys

    home = Home.find()
    revoked = revoke_keys(home, name)
    if as_json:
        print_json([_shown(key) for key in revoked])
        return
    print("Revoked " + ", ".join(f"{key.id} ({key.caller})" for key in revoked) + ".")
    if all(key.revoked for key in read_keys(home)):
        print(f"Clients still need a key. To serve without keys again, delete {home.keys_file} and restart")


def _shown(key: "Key") -> dict[str, object]:
    return {name: getattr(key, name) for name in ("id", "caller", "max_priority", "admin", "created")}
