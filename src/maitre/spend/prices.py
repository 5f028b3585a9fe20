"""The price of a model at a provider: the operator's, else the catalog's."""

import asyncio
import importlib
import time
from datetime import UTC, datetime

from msgspec import structs

from maitre.config.schema import PriceTable
from maitre.core.patterns import matches
from maitre.core.price import Price, Rates
from maitre.core.provider import Provider
from maitre.spend.ceilings import ceiling

FREE = Price(((-1, Rates.of(0, 0)),), configured=True)
_MOST_REMEMBERED = 5000


class Prices:
    """Answers are kept for the rest of the minute, since some prices change with the date or the hour."""

    def __init__(self, *layers: dict[str, PriceTable]) -> None:
        self._layers = layers
        self._known: dict[tuple[str, str], Price | None] = {}
        self._minute = 0
        self._catalog_loaded = False

    async def find(self, provider: Provider, model: str) -> Price | None:
        is_new = not self._catalog_loaded and (provider.name, model) not in self._known
        if is_new and _needs_catalog(provider, self._table(provider, model)):
            await self.load_catalog()
        return self.get(provider, model)

    async def load_catalog(self) -> None:
        """So that `get` does not hold up the loop."""
        if not self._catalog_loaded:
            await asyncio.to_thread(importlib.import_module, "maitre.spend.catalog")
            self._catalog_loaded = True

    def get(self, provider: Provider, model: str) -> Price | None:
        """None: nobody knows. For a plan, it is what the model would cost by the token."""
        key, minute = (provider.name, model), int(time.time()) // 60
        if minute != self._minute or len(self._known) > _MOST_REMEMBERED:
            self._known, self._minute = {}, minute
        if key in self._known:
            return self._known[key]
        price = self._known[key] = self._look_up(provider, model)
        return price

    def _look_up(self, provider: Provider, model: str) -> Price | None:
        table = self._table(provider, model)
        if not _needs_catalog(provider, table):
            return _configured(table, None, model) if table else FREE
        from maitre.spend.catalog import catalog_price

        listed = catalog_price(provider, model, datetime.now(UTC))
        if table:
            return _configured(table, listed, model)
        return listed and structs.replace(listed, max_output=ceiling(model))

    def _table(self, provider: Provider, model: str) -> PriceTable | None:
        """An exact name goes before any pattern, and patterns go in the file's order."""
        names = (f"{provider.name}/{model}", model)
        for tables in self._layers:
            patterns = (table for key, table in tables.items() if any(matches(key, name) for name in names))
            if found := next(filter(None, map(tables.get, names)), None) or next(patterns, None):
                return found
        return None


def _needs_catalog(provider: Provider, table: PriceTable | None) -> bool:
    return not ((provider.self_hosted and not provider.plan) or (table and table.context_window and table.max_output))


def _configured(table: PriceTable, listed: Price | None, model: str) -> Price:
    tiers = tuple(
        sorted([(-1, table.rates()), *((tier.above, tier.rates()) for tier in table.long_context)], key=lambda t: t[0])
    )
    window = table.context_window or (listed.context_window if listed else None)
    return Price(tiers, {}, window, table.max_output or (ceiling(model) if listed else None), configured=True)
