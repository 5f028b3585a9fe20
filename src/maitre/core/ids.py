"""Ids that name the life of the gateway that made them, so that what a dead one leaves behind can be told."""

import itertools
import secrets

BATCH = "batch_"  # what a provider batch makes is the batch's own, and outlives any gateway
_LENGTH = 10
_NUMBERS = itertools.count(1)
_life = secrets.token_hex(_LENGTH // 2)


def life() -> str:
    return _life


def begin_life() -> None:
    """A gateway that the others have taken for dead goes on under a new name."""
    global _life
    _life = secrets.token_hex(_LENGTH // 2)


def new_id(kind: str) -> str:
    return f"{kind}_{_life}{next(_NUMBERS):x}"


def owner_of(id: str) -> str:
    """The life, or the provider batch, that a call, an attempt or a lease belongs to."""
    return id.partition("-")[0] if id.startswith(BATCH) else id.partition("_")[2][:_LENGTH]
