"""A queue as its status shows it."""

import math
from typing import Any

from maitre.scheduling.messages import Ticket
from maitre.scheduling.scheduler import Scheduler


def view(scheduler: Scheduler, now: float, caller: str | None = None) -> dict[str, Any]:
    """With `caller`, only that caller's holders and waiters are listed; the totals stay whole."""
    settings, memory = scheduler.settings, scheduler.warmth.memory
    aside = [waiter for waiter in scheduler.waiters.values() if waiter.aside_until is not None]
    idle_yield = scheduler.warmth.idle_yield(memory.context)
    return {
        "slots": settings.slots,
        "holders": [
            _entry(lease.ticket) | {"running": lease.call is not None, "held_s": round(now - lease.since, 3)}
            for lease in scheduler.slots.leases.values()
            if caller in (None, lease.ticket.caller)
        ],
        "waiting": [
            _entry(waiter.ticket) | {"position": position, "waited_s": round(now - waiter.arrived, 3)}
            for position, waiter in enumerate(scheduler.order.expected(now) + aside, 1)
            if caller in (None, waiter.ticket.caller)
        ],
        "depth": len(scheduler.waiters),
        "switches": scheduler.slots.switches,
        "paused_s": round(max(0, scheduler.brake.until - now), 3),
        "warm": settings.warm,
        "swapping": settings.swapping,
        "idle_yield": None if not settings.warm else "never" if idle_yield == math.inf else round(idle_yield, 3),
        "switch_loss": memory.cache.share and round(memory.cache.share, 3),
        "cache_hit_rate": round(memory.cached_tokens / memory.prompt_tokens, 4) if memory.prompt_tokens else None,
    }


def _entry(ticket: Ticket) -> dict[str, Any]:
    return {
        "call": ticket.id,
        "session": ticket.session,
        "caller": ticket.caller,
        "role": ticket.role,
        "group": ticket.group,
        "priority": ticket.priority,
        "model": ticket.model,
    }
