import asyncio

import pytest

from tests.harness import command, one_queue, until


async def test_a_reload_loses_no_waiter_and_a_bad_file_keeps_the_last_good_one(serve, provider):
    good = one_queue(provider.url)
    gateway = await serve(good)
    gate, blocker = await gateway.occupy(provider)
    waiter = await gateway.enqueue()
    for text, cause in ((good + "slot = 2", "queues.local.slot"), (good[:-20], "maitre.toml"), ("", "empty")):
        await gateway.save_config(text)
        status = await gateway.status()
        assert cause in status["config_error"]
        assert (status["queues"][0]["slots"], status["queues"][0]["depth"]) == (1, 1)
    assert "not in use" in (await gateway.command("status")).stdout
    await gateway.save_config(b"\xef\xbb\xbf" + (good + "slots = 2").replace("\n", "\r\n").encode())
    assert (await waiter).status == 200
    assert (await gateway.status())["config_error"] is None
    gate.open()
    await blocker


async def test_a_renamed_queue_keeps_its_running_calls_and_waiters(serve, provider):
    gateway = await serve(one_queue(provider.url))
    gate, blocker = await gateway.occupy(provider)
    calls = [await gateway.enqueue()]
    await gateway.save_config(one_queue(provider.url, 'match = ["local"]').replace("queues.local", "queues.gpu"))
    calls.append(await gateway.enqueue())
    assert [(queue["name"], queue["depth"]) for queue in (await gateway.status())["queues"]] == [("gpu", 2)]
    gate.open()
    await asyncio.gather(blocker, *calls)
    assert provider.most_running == 1


async def test_a_waiter_is_served_after_its_provider_is_removed(serve, standin):
    old, new = await standin(), await standin()
    gateway = await serve(one_queue(old.url))
    gate, blocker = await gateway.occupy(old)
    waiter = await gateway.enqueue("waiter")
    await gateway.save_config(f'[providers.new]\nbase_url = "{new.url}"')
    assert (await gateway.call()).headers["x-maitre-provider"] == "new"
    gate.open()
    assert [answer.status for answer in await asyncio.gather(blocker, waiter)] == [200, 200]


async def test_a_config_written_after_the_start_is_picked_up(serve, provider):
    gateway = await serve()
    assert "--upstream" in (await gateway.call()).json["error"]["message"]
    await gateway.save_config(one_queue(provider.url))
    await until(lambda: "Reloaded" in gateway.output())
    assert (await gateway.call()).status == 200


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["serve"], "server.lisen: unknown key; did you mean 'listen'?"),
        (["serve", "--config", "absent.toml"], "absent.toml"),
        (["serve", "--upstream", "localhost:8080"], "--upstream"),
        (["serve", "--lisen", "x"], "--listen"),
        (["keys", "revoke", "nobody"], "nobody"),
    ],
)
async def test_a_command_that_fails_says_why_in_one_line(home, args, cause):
    (home / "maitre.toml").write_text('[server]\nlisen = "127.0.0.1:0"')
    failed = await command(home, *args)
    assert failed.returncode != 0
    assert (cause in failed.stderr, failed.stderr.count("\n"), failed.stdout) == (True, 1, "")
