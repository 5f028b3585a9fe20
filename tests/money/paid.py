from decimal import Decimal

from tests.harness import chat, one_queue


def metered(url, budget="usd = 1", price="input = 0\noutput = 1000", rules='slots = "unlimited"', provider="", rest=""):
    """One paid provider. At the usual price, an output token costs a tenth of a cent."""
    config = one_queue(url, rules, "self_hosted = false\n" + provider, rest)
    return config + (f"[prices.m]\n{price}\n" if price else "") + (f"[[budgets]]\n{budget}\n" if budget else "")


def dime(**fields):
    """A request that can cost $0.10 at the usual price."""
    return chat(**{"max_tokens": 100} | fields)


async def spend(gateway, query=""):
    report = (await gateway.admin("GET", "/maitre/spend?" + query)).json
    return {name: Decimal(value) if name.endswith("_usd") else value for name, value in report.items()}


async def entries(gateway):
    return (await gateway.admin("GET", "/maitre/ledger?limit=10000")).json["entries"][::-1]
