"""One call's money: an early refusal, a hold for each attempt, and each attempt's settlement."""

import asyncio
from collections.abc import Callable

from msgspec import structs

from maitre.core.budget import Account
from maitre.core.clock import day_of, now_ms
from maitre.core.errors import CallError
from maitre.core.extensions import Call
from maitre.core.money import show_usd, usd_text
from maitre.core.price import Price
from maitre.engine.attempt import Attempt
from maitre.engine.bill import bill, rates_text
from maitre.engine.dispatch import Dispatch
from maitre.scheduling.messages import Ticket
from maitre.spend.book import Lack, unsent
from maitre.spend.bound import Bound, bound
from maitre.spend.claims import Claim
from maitre.spend.ledger import MOST_UNWRITTEN
from maitre.spend.prices import FREE
from maitre.spend.treasury import Treasury
from maitre.store.spend import Entry, Refusal
from maitre.store.sql import StoreError


class Purse:
    __slots__ = ("_attempts", "_bound", "_claim", "_dispatch", "_entry", "_price", "_ticket", "_treasury")

    def __init__(self, treasury: Treasury, dispatch: Dispatch, ticket: Ticket, price: Price | None) -> None:
        self._treasury = treasury
        self._dispatch = dispatch
        self._ticket = ticket
        self._price = price
        self._bound: Bound | None = None
        self._claim: Claim | None = None
        self._entry: Entry | None = None  # of the attempt in hand
        self._attempts = 0

    def call(self) -> Call:
        request, ticket = self._dispatch.request, self._ticket
        return Call(
            id=ticket.id,
            endpoint=request.body.route.path,
            provider=self._dispatch.choice.provider.name,
            model=ticket.model,
            caller=ticket.caller,
            project=request.labels.project,
            session=ticket.session,
            intent=request.labels.intent,
            priority=ticket.priority,
            body=request.body.data,
        )

    async def admit(self) -> None:
        """The budget's hook. It spares the wait of a call that could not go anyway, and holds nothing."""
        ledger = self._treasury.ledger
        if ledger.failure and ledger.unwritten >= MOST_UNWRITTEN and self._price is not FREE:
            raise StoreError(f"The call was not sent, as it could not be recorded. {ledger.failure}")
        if self._price is FREE or not ledger.budgets.all:
            return
        accounts = ledger.budgets.accounts(self._new_entry().payer)
        if usd := self._most(accounts):
            if not ledger.failure and not all(account in ledger.balances for account in accounts):
                await ledger.flush(accounts)
            for account in accounts:
                balance = ledger.balances.get(account)
                if balance and account.budget.enforced and balance.spent + usd > account.budget.usd:
                    raise self._exhausted(account, balance.spent)

    async def hold(self, wake: Callable[[], None]) -> bool:
        """Begin an attempt. False: other calls' holds are in the way, and `wake` is called when to try again."""
        treasury, entry = self._treasury, self._new_entry()
        accounts = () if self._price is FREE else treasury.ledger.budgets.accounts(entry.payer)
        enforced = any(account.budget.enforced for account in accounts)
        if (usd := self._most(accounts)) and (enforced or not treasury.ledger.failure):
            assert self._bound
            claim = self._claim = self._claim or Claim(usd, self._ticket.priority, wake)
            hold = structs.replace(
                entry, held=usd, basis="uncertain", usd=usd, rates=rates_text(self._bound.rates), calls=1
            )
            if blocked := treasury.claims.behind(claim, accounts) or await self._store(hold, enforced):
                treasury.claims.add(claim, blocked)
                treasury.review_soon()
                return False
            if enforced:
                self._dispatch.cap_output(self._bound.output_cap)
        self._stop_claiming()
        self._entry = self._entry or entry
        self._attempts += 1
        return True

    def settle(self, attempt: Attempt, *, left: bool, retried: bool) -> Entry:
        entry, self._entry = self._entry, None
        assert entry
        bill(entry, attempt, self._price, self._dispatch.request.body.data, left=left)
        entry.calls = int(attempt.sent and not retried)
        if attempt.reading.cut_short and self._dispatch.capped:
            entry.flags = f"{entry.flags} cut_short".lstrip()
        self._treasury.ledger.settle(entry)
        return entry

    def close(self) -> None:
        """Give back whatever is left, however the call ended."""
        self._stop_claiming()
        if self._entry and self._entry.held:
            self._treasury.ledger.settle(unsent(self._entry))

    def refused(self, error: CallError, hook: str, account: Account | None = None) -> CallError:
        """Leave an audit row for a refusal."""
        ticket, provider = self._ticket, self._dispatch.choice.provider.name
        row = Refusal(now_ms(), ticket.id, ticket.caller, provider, ticket.model or "", hook, error.code, str(error))
        self._treasury.ledger.audit(row, account)
        return error

    async def _store(self, hold: Entry, enforced: bool) -> Account | None:
        """Put the hold on disk, or return the account that has no room for it yet."""
        verdict = self._treasury.ledger.hold(hold)
        try:
            shortfall = await verdict
        except asyncio.CancelledError:
            if not verdict.cancelled() and not verdict.exception() and verdict.result() is None:
                self._entry = hold  # it was stored just as the client left
            raise
        except StoreError:
            if enforced:
                raise
            return None
        if shortfall is None:
            self._entry = hold
        elif shortfall.lack is Lack.MONEY:
            raise self._exhausted(shortfall.account, shortfall.balance.spent)
        return shortfall.account if shortfall else None

    def _most(self, accounts: tuple[Account, ...]) -> int:
        """What to hold against these accounts."""
        if not accounts:
            return 0
        provider = self._dispatch.choice.provider
        if self._price is None:
            if enforced := [account for account in accounts if account.budget.enforced]:
                model = self._ticket.model or ""
                message = (
                    f"{enforced[0]} applies, and maitre knows no price for {model!r} at {provider.name!r}. "
                    f'Add [prices."{model}"] to maitre.toml'
                )
                raise self.refused(CallError("unpriced_model", message, final=True), "budget")
            return 0
        self._bound = self._bound or bound(self._dispatch.request.body, self._price, provider.default_max_tokens)
        return self._bound.usd

    def _exhausted(self, account: Account, spent: int) -> CallError:
        assert self._bound
        budget = account.budget
        resets = f"It resets at {account.resets}" if account.resets else "It does not reset"
        message = (
            f"{account} allows {show_usd(budget.usd)} {'in all' if budget.per == 'total' else 'a ' + budget.per}, "
            f"of which {show_usd(spent)} is spent, and this call could cost up to ${usd_text(self._bound.usd)} "
            f"({self._bound.input:,} tokens in, {self._bound.output:,} out). {resets}. Raise the cap, or ask for less"
        )
        return self.refused(CallError("budget_exhausted", message, final=True), "budget", account)

    def _stop_claiming(self) -> None:
        if self._claim and self._treasury.claims.remove(self._claim):
            self._treasury.review_soon()

    def _new_entry(self) -> Entry:
        request, ticket, now = self._dispatch.request, self._ticket, now_ms()
        return Entry(
            f"{ticket.id}.{self._attempts + 1}",
            0,
            now,
            day_of(now),
            ticket.caller,
            request.labels.project or "",
            self._dispatch.choice.provider.name,
            ticket.model or "",
            ticket.session or "",
            request.labels.intent or "",
            ticket.id,
            request.body.route.path,
            request.body.fields.model or "",
        )
