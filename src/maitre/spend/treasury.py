"""The gateway's money: its prices, the budgets in force, the ledger, and the calls that wait for a settlement."""

import asyncio
import functools
from collections.abc import Callable
from pathlib import Path

from maitre.config.schema import File, PriceTable
from maitre.core.budget import HUB_PREFIX, Budget
from maitre.core.errors import CallError, suggest
from maitre.spend.book import Alert, Budgets
from maitre.spend.claims import Claims
from maitre.spend.ledger import Ledger
from maitre.spend.prices import Prices
from maitre.store import spend as sql
from maitre.store.database import Database


class Treasury:
    def __init__(
        self, path: Path, file: File, on_alert: Callable[[Alert], None], on_change: Callable[[], None]
    ) -> None:
        database = Database(path, file.server.database)
        self.claims = Claims()
        self._on_alert = on_alert
        self._on_change = on_change
        self.imposed: tuple[Budget, ...] = ()  # by the hub
        self._agreed: dict[str, PriceTable] = {}
        self.set_at_run_time = {budget.name: budget for budget in database.read_now(sql.budgets)}
        self.ledger = Ledger(database, Budgets(()), self._committed)
        self.configure(file)

    def configure(self, file: File) -> None:
        self._file = file
        self.prices = Prices(file.prices, self._agreed)
        self.configured = {budget.name: budget for budget in file.budgets}
        self._gather()

    def impose(self, budgets: tuple[Budget, ...], prices: dict[str, PriceTable]) -> None:
        """The hub's caps apply beside the local ones. Its prices go between the operator's and the catalog's."""
        self.imposed, self._agreed = budgets, prices
        self.configure(self._file)

    async def set_budget(self, name: str, budget: Budget | None) -> None:
        """Set a cap that survives a restart, or with None remove it."""
        if name.startswith(HUB_PREFIX):
            raise CallError("invalid_request", f"Caps named {HUB_PREFIX}… are the hub's, and are set there")
        if name in self.configured and not (budget is None and name in self.set_at_run_time):
            raise CallError("invalid_request", f"Budget {name!r} is set in maitre.toml; change it there")
        if budget is None and name not in self.set_at_run_time:
            raise CallError("not_found", f"There is no budget {name!r}; {suggest(name, self.set_at_run_time)}")
        await asyncio.shield(self._store(name, budget))  # what is stored must also come into force

    async def refresh(self) -> None:
        """Take in the caps that were set through other gateways."""
        self.set_at_run_time = {budget.name: budget for budget in await self.ledger.database.write(sql.budgets)}
        self._gather()

    async def review_shared(self) -> None:
        """Other gateways' settlements wake nobody here, so calls that wait for one have to look."""
        if accounts := self.claims.accounts:
            await self.ledger.flush(accounts)

    def review_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self._committed, [])

    async def _store(self, name: str, budget: Budget | None) -> None:
        await self.ledger.database.write(functools.partial(sql.set_budget, name=name, budget=budget))
        self.set_at_run_time.pop(name, None)
        self.set_at_run_time |= {name: budget} if budget else {}
        self._gather()
        self._on_change()

    def _gather(self) -> None:
        budgets = (*self.configured.values(), *self.set_at_run_time.values(), *self.imposed)
        if budgets != self.ledger.budgets.all:
            self.ledger.use(Budgets(budgets))
            self.review_soon()

    def _committed(self, alerts: list[Alert]) -> None:
        self.claims.review(self.ledger.balances)
        for alert in alerts:
            self._on_alert(alert)
