"""What the tests of batches share. They run on SQLite alone, unless they are marked."""

import pytest

from tests.harness import until
from tests.jobs.batch_standins import KEY, OpenAiBatches
from tests.money.paid import metered
from tests.standin import answering

both_databases = pytest.mark.parametrize("database_url", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def database_url(request):
    return request.getfixturevalue("postgres").database() if getattr(request, "param", "") == "postgres" else None


@pytest.fixture
async def api(request, monkeypatch):
    monkeypatch.setenv("BATCH_KEY", KEY)
    api = await getattr(request, "param", OpenAiBatches)(["m", "large"]).start()
    api.usual = answering(output=100)
    yield api
    await api.stop()


def config(api, budget="usd = 10", poll=0.1, **options):
    provider = f'api_key_env = "BATCH_KEY"\nbatch = "{api.name}"\nbatch_poll = {poll}'
    return metered(api.url, budget, provider=provider, **options)


async def made(api, number):
    await until(lambda: len(api.batches) >= number, 40)
    return api.batches[number - 1]


async def crash(gateway):
    gateway.process.kill()
    await gateway.restart()
