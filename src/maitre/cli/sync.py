"""`maitre sync`. A running gateway does the work; if there is none, none is started."""

import contextlib
import os
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maitre.cli.output import JsonFlag, checked, connect, dollars, print_json, print_table, printable, warn
from maitre.core.endpoints import host_of, is_loopback, parse_url
from maitre.core.errors import MaitreError
from maitre.core.home import Home

if TYPE_CHECKING:
    from maitre.config.resolve import Config

app = typer.Typer()
_RELOADS_WITHIN = 10


@app.command()
def sync(
    join: Annotated[str | None, typer.Option(metavar="URL", help="The invitation, or - to read it.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print what would be sent, and send nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Send spend and status to the organisation's hub, and fetch its caps."""
    home = Home.find()
    if join and dry_run:
        raise MaitreError("--dry-run works before joining too: run it without --join")
    if join:
        _join(home, sys.stdin.readline() if join == "-" else join)
    done = _ask_gateway(dry_run, reloading=bool(join)) if _has_gateway(home) else _alone(home, dry_run)
    if dry_run or as_json:
        print_json(done)
        return
    days = f"{done['days']} day{'s' * (done['days'] != 1)} of spend" if done["days"] else "no new spend"
    where = f"{done['hub']} as {done['member']} of {done['organisation']}"
    # After a join, a running gateway may have sent its days before it was asked to.
    print(printable(f"Joined {where}, and sent all spend so far." if join else f"Synced with {where}: {days}."))
    if done["caps"]:
        rows = [
            (c["name"], c["member"] or "everyone", dollars(c["usd"]), c["per"], dollars(c["spent_usd"]), c["mode"])
            for c in done["caps"]
        ]
        print_table(("CAP", "FOR", "USD", "PER", "SPENT", "MODE"), rows)


def _has_gateway(home: Home) -> bool:
    from maitre.client.locate import local_url

    if os.environ.get("MAITRE_URL"):
        return True
    with contextlib.suppress(MaitreError):
        return bool(local_url(home) and connect().call("GET", "/maitre/health"))
    return False


def _ask_gateway(dry_run: bool, *, reloading: bool) -> Any:
    import msgspec

    from maitre.server.syncer import NO_HUB

    deadline = time.monotonic() + _RELOADS_WITHIN
    while True:
        try:
            with connect().stream("GET" if dry_run else "POST", "/maitre/sync", None, patience=None) as response:
                return msgspec.json.decode(response.read())
        except MaitreError as error:
            if not (reloading and NO_HUB in str(error)):
                raise
            if time.monotonic() > deadline:
                raise MaitreError("Joined, but the running gateway reads another config: copy [hub] there") from None
        time.sleep(0.1)


def _alone(home: Home, dry_run: bool) -> Any:
    import msgspec
    import uvloop

    from maitre.server.syncer import NO_HUB, Syncer
    from maitre.store.database import Database

    config = _config(home)
    if not (dry_run or config.file.hub):
        raise MaitreError(NO_HUB)
    home.create()
    with contextlib.closing(Database(home.spend_db, config.file.server.database)) as database:
        syncer = Syncer(home, database)
        return msgspec.to_builtins(uvloop.run(syncer.preview(config, {}) if dry_run else syncer.run(config, {})))


def _join(home: Home, invitation: str) -> None:
    """Nothing is written until the hub has accepted the token."""
    import json

    import uvloop

    from maitre.client.locate import is_local
    from maitre.core.sync import JOIN, Policy
    from maitre.server.hub_link import Link

    address, _, token = invitation.strip().rpartition(JOIN)
    if not (address and token):
        raise MaitreError("--join: expected the whole URL that `maitre hub invite NAME` printed, with its /join/… end")
    if not is_local(home):
        raise MaitreError("MAITRE_URL names another gateway: join on its machine, or unset that")
    link, hub = Link(checked("--join", parse_url, address), token), _config(home).file.hub
    if hub and (hub.url != link.url or hub.token_env):
        raise MaitreError(f"{home.config_file} has [hub] for {hub.url} already. Remove that table, and join again")
    if link.url.startswith("http:") and not is_loopback(host_of(link.url)):
        warn("This hub is not behind https, so its token and your spend travel unencrypted")
    uvloop.run(link.ask("/v1/policy", Policy))
    home.create()
    link.keep(home)
    if not hub:
        home.config_file.parent.mkdir(parents=True, exist_ok=True)
        with home.config_file.open("a", encoding="utf-8") as file:
            file.write(f"\n[hub]\nurl = {json.dumps(link.url, ensure_ascii=False)}\n")


def _config(home: Home) -> "Config":
    from maitre.config.source import Source

    source = Source(home.config_file)
    return source.parse(source.read())
