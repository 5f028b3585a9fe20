import json
import stat

from tests.harness import chat, command, one_queue
from tests.standin import CHAT, MESSAGES, refusing


async def add_key(gateway, *args):
    return json.loads((await gateway.command("keys", "add", *args, "--json")).stdout)


async def test_a_web_page_cannot_use_the_gateway(serve, provider):
    gateway = await serve(one_queue(provider.url, rest='[server]\nallowed_hosts = ["llm.example.org"]'))
    pages = [{"Origin": origin} for origin in ("https://page.example", "null", "http://127.0.0.1:3000")]
    pages += [{"Host": host} for host in ("rebound.example", "127.0.0.1.example", "localhost.example:4777")]
    for headers in pages:
        assert (await gateway.call(headers=headers)).code == "forbidden"
        assert (await gateway.request("GET", "/maitre/status", headers=headers)).status == 403
    assert not provider.seen
    hosts = ("localhost:1", "[::1]:4777", "host.docker.internal:4777", "LLM.example.org")
    for headers in [{"Host": host} for host in hosts] + [{"Origin": gateway.url}]:
        assert (await gateway.call(headers=headers)).status == 200
    assert stat.S_IMODE(gateway.home.stat().st_mode) == 0o700
    assert stat.S_IMODE((gateway.home / "admin.token").stat().st_mode) == 0o600


async def test_it_refuses_to_listen_beyond_loopback_without_keys(home):
    refused = await command(home, "serve", "--listen", "0.0.0.0:0")
    assert (refused.returncode, "maitre keys add" in refused.stderr) == (1, True)


async def test_keys_are_added_and_revoked_without_a_restart_and_stored_hashed(serve, provider):
    gateway = await serve(one_queue(provider.url))
    key = await add_key(gateway, "ci")
    secret = key["key"]
    assert (await gateway.call()).code == "unauthorized"
    assert (await gateway.request("GET", "/maitre/health")).status == 200
    for headers in ({"Authorization": f"Bearer {secret}"}, {"x-api-key": secret}, {"x-maitre-key": secret}):
        assert (await gateway.call(headers=headers)).status == 200
    assert secret not in str(provider.seen) + (gateway.home / "keys.json").read_text()
    assert key["id"] in (await gateway.command("keys", "list")).stdout
    assert (await gateway.command("status")).returncode == 0  # by the admin token
    await gateway.command("keys", "revoke", key["id"])
    assert (await gateway.call(key=secret)).status == (await gateway.call()).status == 401


async def test_a_key_decides_the_caller_its_priority_and_what_it_sees(serve, provider, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "made-up")
    keys = '[[keys]]\nkey_env = "TEST_KEY"\ncaller = "ci"\nmax_priority = "child"'
    gateway = await serve(one_queue(provider.url, rest=keys))
    other = (await add_key(gateway, "other"))["key"]
    gate, blocker = await gateway.occupy(provider, key=other)
    theirs = await gateway.enqueue(key=other, session="s", priority=100)
    mine = await gateway.enqueue(headers={"x-api-key": "made-up"}, session="s", caller="boss", priority=0)
    as_ci = {"headers": {"x-maitre-key": "made-up"}}
    assert (await gateway.request("POST", "/maitre/sessions/s/promote", **as_ci)).json["priority"] == 50
    [seen] = (await gateway.request("GET", "/maitre/status", **as_ci)).json["queues"]
    assert (seen["holders"], [entry["caller"] for entry in seen["waiting"]]) == ([], ["ci"])
    everyone = [(entry["caller"], entry["priority"]) for entry in (await gateway.queue())["waiting"]]
    assert everyone == [("ci", 50), ("other", 100)]
    gate.open()
    for call in (blocker, theirs, mine):
        await call
    assert "made-up" not in str(provider.seen)


async def test_a_clients_key_goes_only_to_the_provider_that_it_selected(serve, standin, monkeypatch):
    monkeypatch.setenv("HELD_KEY", "held")
    passes, holds, elsewhere = await standin(["a"]), await standin(["b"]), await standin(["c"])
    gateway = await serve(
        f'[providers.passes]\nbase_url = "{passes.url}"\n[providers.elsewhere]\nbase_url = "{elsewhere.url}"\n'
        f'[providers.holds]\nbase_url = "{holds.url}"\napi_key_env = "HELD_KEY"\n[aliases]\n"passes/x" = "c"\n'
        f'[providers.keyless]\nbase_url = "{holds.url}"\napi_key_env = "UNSET_KEY"'
    )
    own = {"Authorization": "Bearer own", "x-api-key": "own"}
    for model, path in (("a", CHAT), ("b", CHAT), ("b", MESSAGES), ("passes/x", CHAT)):
        assert (await gateway.call(path=path, body=chat(model=model), headers=own)).status == 200
    assert passes.seen[0].headers["authorization"] == "Bearer own"
    assert (holds.seen[0].headers["authorization"], holds.seen[1].headers["x-api-key"]) == ("Bearer held", "held")
    assert "own" not in str(holds.seen + elsewhere.seen)

    passes.script.append(refusing(307, {"Location": elsewhere.url + "/chat/completions"}))
    assert (await gateway.call(body=chat(model="a"), headers=own)).status == 502
    assert len(elsewhere.seen) == 1

    assert "UNSET_KEY" in (await gateway.call(provider="keyless")).json["error"]["message"]
    assert "UNSET_KEY" in (await gateway.command("status")).stdout
