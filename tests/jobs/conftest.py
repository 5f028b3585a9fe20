import pytest


@pytest.fixture
def serve(serve, database_url):
    """Every test of jobs runs on both databases."""

    async def start(config, *args):
        line = f'[server]\ndatabase = "{database_url}"\ngateway_ttl = 6\n' if database_url else "[server]\n"
        return await serve(config.replace("[server]\n", line) if "[server]\n" in config else config + line, *args)

    return start
