"""One call's money: an early refusal, a hold for each attempt, and each attempt's settlement."""

import asyncio
from collections.abc import Callable

from msgspec import structs

from maitre.core.budget import HUB_PREFIX, Account, Balance
from maitre.core.clock import day_of, now_ms
from maitre.core.errors import CallError
from maitre.core.extensions import Call
from maitre.core.labels import is_name
from maitre.core.money import show_usd, usd_text
from maitre.core.price import Price
from maitre.engine.attempt import Attempt
from maitre.engine.bill import bill, lost, rates_text, worth
from maitre.engine.dispatch import Dispatch
from maitre.engine.request import Request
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
    __slots__ = ("_billed", "_bound", "_claim", "_entry", "_price", "_treasury", "dispatch", "ticket")

    def __init__(self, treasury: Treasury, dispatch: Dispatch, ticket: Ticket, price: Price | None) -> None:
        self._treasury = treasury
        self.dispatch = dispatch
        self.ticket = ticket
        provider = dispatch.choice.provider
        self._price = FREE if provider.plan or provider.is_agent else price  # an agent's calls pay for themselves
        self._bound: Bound | None = None
        self._claim: Claim | None = None
        self._entry: Entry | None = None  # of the attempt in hand
        self._billed: Entry | None = None  # it is settled once its answer has been stored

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
                if balance and account.budget.enforced and balance.gone + usd > account.budget.usd:
                    raise self._exhausted(account, balance)

    async def hold(self, wake: Callable[[], None]) -> bool:
        """Begin an attempt. False: other calls' holds are in the way, and `wake` is called when to try again."""
        treasury, entry = self._treasury, self._new_entry()
        accounts = () if self._price is FREE else treasury.ledger.budgets.accounts(entry.payer)
        enforced = any(account.budget.enforced for account in accounts)
        if (usd := self._most(accounts)) and (enforced or not treasury.ledger.failure):
            assert self._bound
            claim = self._claim = self._claim or Claim(usd, self.ticket.priority, wake)
            hold = structs.replace(
                entry, held=usd, basis="uncertain", usd=usd, rates=rates_text(self._bound.rates), calls=1
            )
            if blocked := treasury.claims.behind(claim, accounts) or await self._store(hold, enforced):
                treasury.claims.add(claim, blocked)
                treasury.review_soon()
                return False
            if enforced:
                self.dispatch.cap_output(self._bound.output_cap)
        self._stop_claiming()
        self._entry = self._entry or (self._new_entry() if usd else entry)
        self.dispatch.request.attempts += 1
        return True

    def if_lost(self) -> Entry:
        """What the attempt in hand is charged if nothing more is heard of it."""
        assert self._entry
        return self._entry if self._entry.held else lost(self._entry, self._price, self.dispatch.request.body.data)

    def hand_over(self) -> Entry:
        """The attempt in hand becomes a provider batch's to settle."""
        entry, self._entry = self.if_lost(), None
        return entry

    def settle(self, attempt: Attempt, *, left: bool, retried: bool) -> Entry:
        entry, self._entry, choice = self._entry, None, self.dispatch.choice
        assert entry
        bill(entry, attempt, self._price, self.dispatch.request.body.data, left=left)
        if choice.provider.is_agent and attempt.model and is_name(attempt.model):
            entry.model = entry.model or attempt.model
        if choice.provider.plan:
            entry.subscription_value = worth(entry, attempt, self._treasury.prices.get(choice.provider, entry.model))
        elif choice.instead_of and entry.usd is not None:
            entry.routing_savings = max(0, worth(entry, attempt, choice.instead_of) - entry.usd)
        entry.calls = int(attempt.sent and not retried)
        if attempt.reading.cut_short and self.dispatch.capped:
            entry.flags = f"{entry.flags} cut_short".lstrip()
        if self.dispatch.request.keep and attempt.done and not attempt.failed:
            self._billed = entry
        else:
            self._treasury.ledger.settle(entry)
        return entry

    def close(self) -> None:
        """Give back whatever is left, however the call ended."""
        self._stop_claiming()
        if self._billed:
            self._treasury.ledger.settle(self._billed)
        elif self._entry and (self._entry.held or self.dispatch.request.keep):
            self._treasury.ledger.settle(unsent(self._entry))
        self._entry = self._billed = None

    def refused(self, error: CallError, hook: str, account: Account | None = None) -> CallError:
        """Leave an audit row for a refusal."""
        ticket, provider = self.ticket, self.dispatch.choice.provider.name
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
            self.dispatch.request.attempts += 1  # that one is withdrawn, in case its hold was stored even so
            return None
        if shortfall is None:
            self._entry = hold
        elif shortfall.lack is Lack.MONEY:
            raise self._exhausted(shortfall.account, shortfall.balance)
        return shortfall.account if shortfall else None

    def _most(self, accounts: tuple[Account, ...]) -> int:
        """What to hold against these accounts."""
        if not accounts:
            return 0
        provider = self.dispatch.choice.provider
        if self._price is None:
            if enforced := [account for account in accounts if account.budget.enforced]:
                model = self.ticket.model or ""
                message = (
                    f"{enforced[0]} applies, and maitre knows no price for {model!r} at {provider.name!r}. "
                    f'Add [prices."{model}"] to maitre.toml'
                )
                raise self.refused(CallError("unpriced_model", message, final=True), "budget")
            return 0
        self._bound = self._bound or bound(self.dispatch.request.body, self._price, provider.default_max_tokens)
        return self._bound.usd

    def _exhausted(self, account: Account, balance: Balance) -> CallError:
        assert self._bound
        budget = account.budget
        resets = f"It resets at {account.resets}" if account.resets else "It does not reset"
        advice = "Raise the cap"
        if budget.name.startswith(HUB_PREFIX):
            advice = "That is what others have left of the hub's cap: have its admin raise it"
        batches = f" and {show_usd(balance.lasting)} held by provider batches" if balance.lasting else ""
        message = (
            f"{account} allows {show_usd(budget.usd)} {'in all' if budget.per == 'total' else 'a ' + budget.per}, "
            f"of which {show_usd(balance.spent)} is spent{batches}, "
            f"and this call could cost up to ${usd_text(self._bound.usd)} "
            f"({self._bound.input:,} tokens in, {self._bound.output:,} out). {resets}. {advice}, or ask for less"
        )
        return self.refused(CallError("budget_exhausted", message, final=True), "budget", account)

    def _stop_claiming(self) -> None:
        if self._claim and self._treasury.claims.remove(self._claim):
            self._treasury.review_soon()

    def _new_entry(self) -> Entry:
        request, ticket, now = self.dispatch.request, self.ticket, now_ms()
        return Entry(
            f"{ticket.id}.{request.attempts + 1}",
            0,
            now,
            day_of(now),
            ticket.caller,
            request.labels.project or "",
            self.dispatch.choice.provider.name,
            ticket.model or "",
            ticket.session or "",
            request.labels.intent or "",
            ticket.id,
            request.body.route.path,
            request.body.fields.model or "",
            self.dispatch.choice.reason,
            self.dispatch.choice.effort or request.body.effort or "",
        )


def call_of(request: Request, provider: str, ticket: Ticket | None) -> Call:
    """A call as hooks see it. One that a person answers has no ticket."""
    labels = request.labels
    return Call(
        id=request.id,
        endpoint=request.body.route.path,
        provider=provider,
        model=ticket.model if ticket else None,
        caller=labels.caller,
        project=labels.project,
        session=ticket.session if ticket else labels.session,
        intent=labels.intent,
        priority=ticket.priority if ticket else labels.priority,
        body=request.body.data,
    )
