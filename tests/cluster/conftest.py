import asyncio

import pytest


@pytest.fixture
def cluster(serve, postgres):
    """Starts gateways at the same moment, on one new database."""

    async def start(size, config, ttl=30):
        shared = f'{config}\n[server]\ndatabase = "{postgres.database()}"\ngateway_ttl = {ttl}\n'
        return await asyncio.gather(*(serve(shared) for _ in range(size)))

    return start
