"""One exchange with the hub: send the days that it lacks, then fetch the policy and keep it on disk."""

import asyncio
import contextlib
import functools
import importlib
import logging
import secrets
from typing import Any

import msgspec
from msgspec import Struct, structs

from maitre import __version__
from maitre.config.resolve import Config
from maitre.config.schema import PriceTable
from maitre.core.budget import HUB_PREFIX, Budget
from maitre.core.clock import now_ms
from maitre.core.errors import MaitreError
from maitre.core.home import Home, write_private
from maitre.core.money import parse_usd
from maitre.core.sync import Cap, Policy, Receipt, Report, Status
from maitre.fleet.registry import snapshot
from maitre.server.hub_link import Link
from maitre.server.sync_reports import batches, processes
from maitre.store import sync as sql
from maitre.store.database import Database

NO_HUB = "No hub is configured. Join one with `maitre sync --join URL`"
_MOST_ROUNDS = 3
_STATE_FILE = "hub-state.json"

log = logging.getLogger("maitre")


class State(Struct, frozen=True):
    """hub-state.json. Without it, everything is sent again and nothing counts twice."""

    version: int = 1
    gateway: str = msgspec.field(default_factory=lambda: secrets.token_hex(6))
    through: int = 0
    policy: Policy | None = None
    prices: str = '{"schema_version": 1, "models": []}'  # as the hub sent them, each with its as_of


def kept_state(home: Home) -> State | None:
    file = home.state / _STATE_FILE
    try:
        return msgspec.json.decode(file.read_bytes(), type=State)
    except FileNotFoundError:
        pass
    except (OSError, msgspec.DecodeError) as error:
        log.error("%s cannot be read (%s), so the hub's caps apply only from the next sync", file, error)
    return None


def budget_of(cap: Cap, today: str) -> Budget:
    """What the other ledgers have left of a cap. In a new period they have spent nothing yet."""
    elsewhere = parse_usd(cap.spent_elsewhere_usd) if today.startswith(cap.period) else 0
    usd = max(0, parse_usd(cap.usd) - elsewhere)
    return Budget(HUB_PREFIX + cap.name, usd, cap.per, cap.mode, False, "*", cap.project, cap.provider, cap.model)


async def prices_of(state: State, config: Config) -> dict[str, PriceTable]:
    """Raises `ValueError` for prices that make no sense."""
    if state.prices == State().prices:
        return {}
    await asyncio.to_thread(importlib.import_module, "maitre.spend.published")
    from maitre.spend.published import Catalog, price_tables

    rows = msgspec.json.decode(state.prices, type=Catalog).models
    return await asyncio.to_thread(price_tables, rows, config.providers.values())


class Syncer:
    def __init__(self, home: Home, database: Database) -> None:
        self._home = home
        self._database = database
        self._file = home.state / _STATE_FILE
        self._kept = kept_state(home)
        self.state = self._kept or State()

    async def preview(self, config: Config, status: dict[str, Any]) -> list[Report]:
        """The reports that a sync would send now. `status` has the fields that only a running gateway knows."""
        await self._keep(self.state)
        after = self.state.through if config.file.hub else 0  # the next hub to be joined gets every day
        ledger, base = await self._database.write(functools.partial(sql.identity, through=after))
        numbers, rows = await self._database.read(functools.partial(sql.changed_days, after=after - base))
        status = status | await asyncio.to_thread(self._fleet)
        about = Status(__version__, config.file.hub.name if config.file.hub else None, **status)
        reports = []
        for days in await asyncio.to_thread(batches, {day: base + number for day, number in numbers.items()}, rows):
            reports.append(Report(1, self.state.gateway, ledger, now_ms(), about, after, days))
            after = days[-1].version if days else after
        return reports

    async def run(self, config: Config, status: dict[str, Any]) -> dict[str, Any]:
        if not config.file.hub:
            raise MaitreError(NO_HUB)
        link, days = Link.find(self._home, config.file.hub), set[str]()
        reports = await self.preview(config, status)
        try:
            for _ in range(_MOST_ROUNDS):
                if await self._send(link, reports, days):
                    break
                reports = await self.preview(config, status)
        except MaitreError:
            with contextlib.suppress(MaitreError):  # a hub that takes no report may still have a stricter cap
                await self._fetch_policy(link, reports[0].ledger, config)
            raise
        policy = await self._fetch_policy(link, reports[0].ledger, config)
        summary = {"hub": link.url, "organisation": policy.organisation, "member": policy.member}
        return summary | {"days": len(days), "caps": msgspec.to_builtins(policy.caps)}

    def _fleet(self) -> dict[str, Any]:
        """Spend and caps do not wait for a fleet that cannot be read."""
        try:
            fleet = snapshot(self._home)
        except (MaitreError, OSError) as error:
            log.warning("The fleet is left out of this sync: %s", error)
            return {}
        return {"green": fleet["green"], "processes": processes(fleet["processes"])}

    async def _send(self, link: Link, reports: list[Report], days: set[str]) -> bool:
        """False: the hub is not where it was thought to be, as after a restore on either side."""
        for report in reports:
            receipt = await link.ask("/v1/sync", Receipt, report)
            await self._keep(structs.replace(self.state, through=receipt.through))
            days.update(day.day for day in report.days)
            if receipt.through != (report.days[-1].version if report.days else report.after):
                return False
        return True

    async def _fetch_policy(self, link: Link, ledger: str, config: Config) -> Policy:
        policy = await link.ask(f"/v1/policy?ledger={ledger}", Policy)
        try:
            for cap in policy.caps:
                budget_of(cap, cap.period)
        except ValueError as error:
            raise MaitreError(f"The hub's policy cannot be used, so the last one holds: {error}") from None
        known = self.state.policy.prices_version if self.state.policy else ""
        await self._keep(structs.replace(self.state, policy=structs.replace(policy, prices_version=known)))
        if policy.prices_version != known:  # the caps are kept already, whatever becomes of this
            try:
                prices = await link.ask("/v1/prices", dict[str, Any])
                text = msgspec.json.encode(prices).decode() if prices.get("models") != [] else State().prices
                await prices_of(state := structs.replace(self.state, policy=policy, prices=text), config)
            except (MaitreError, ValueError) as error:
                raise MaitreError(f"The hub's new prices cannot be used, so the last ones hold: {error}") from None
            await self._keep(state)
        return policy

    async def _keep(self, state: State) -> None:
        self.state = state
        if state != self._kept:
            try:
                await asyncio.to_thread(write_private, self._file, msgspec.json.encode(state))
            except OSError as error:
                raise MaitreError(f"{self._file} cannot be written: {error.strerror}") from None
            self._kept = state
