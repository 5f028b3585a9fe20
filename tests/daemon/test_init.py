"""The starter config, and pi-llm-queue's file. The addresses here are only text."""

import json
import math
import tomllib

import pytest

from maitre.config.source import Source
from maitre.config.tables import ConfigError
from tests.harness import command, until

MODELS = {
    "providers": {
        "zed": {"baseUrl": "http://192.168.1.9:8001/v1", "apiKey": "literal-secret"},
        "twin": {"baseUrl": "http://192.168.1.9:8001/v1/", "models": [{"baseUrl": "http://gpu.lan/v1"}]},
        "cloud": {"baseUrl": "https://llm.example.org/v1", "apiKey": "$CLOUD_KEY"},
        "builtin": {"apiKey": "!pass show key"},
    }
}


def load(home, llm_queue=None, toml=None):
    (home / "models.json").write_text("// a comment\n" + json.dumps(MODELS))
    for name, text in (("llm-queue.json", llm_queue and json.dumps(llm_queue)), ("maitre.toml", toml)):
        if text:
            (home / name).write_text(text)
    source = Source(home / "maitre.toml", pi=home)
    return source.parse(source.read())


async def test_init_writes_a_starter_and_later_only_adds(home):
    load(home)
    file = home / "maitre.toml"
    await command(home, "init", ANTHROPIC_API_KEY="env-secret")
    written = tomllib.loads(file.read_text())
    assert list(written["providers"]) == ["anthropic", "cloud", "twin", "twin-2"]
    assert written["providers"]["cloud"]["api_key_env"] == "CLOUD_KEY"
    assert (written["queues"], "secret" in file.read_text()) == ({"cloud": {"enabled": False}}, False)

    mine = b'# Mine.\r\n[providers.upstream]\r\nbase_url = "http://GPU.lan:80"  # keep\r\n'
    mine += b"[queues.upstream]\r\nenabled = false"
    file.write_bytes(mine)
    await command(home, "init", "--upstream", "http://localhost:9/v1")
    assert file.read_bytes().startswith(mine + b"\r\n")
    assert list(load(home).providers) == ["upstream", "twin", "upstream-2"]
    before = file.read_bytes()
    assert "Nothing to add" in (await command(home, "init")).stdout
    assert file.read_bytes() == before


async def test_init_leaves_an_invalid_file_alone(home):
    (home / "maitre.toml").write_text("[providers")
    assert (await command(home, "init", "--upstream", "http://localhost:9")).returncode == 1
    assert (home / "maitre.toml").read_text() == "[providers"


def test_every_field_of_llm_queue_json_is_honoured(home):
    defaults = {"agingAfterSlots": 5, "agingAfterMs": 2000, "leaseTtlMs": 9000, "queueTimeoutMs": 7000}
    defaults |= {"failOpen": False, "daemonIdleExitMs": 1500, "logFile": "/var/log/q.jsonl", "blockingTools": ["x"]}
    queues = {
        "zed": {"maxStreams": 9},
        "http://192.168.1.9:8001/v1": {"maxStreams": 2, "idleYieldMs": 0, "policy": "fifo"},
        "pair": {"match": ["cloud", "http://gpu.lan/v1"], "enabled": False},
    }
    config = load(home, {"_comment": "x", "schemaVersion": 1, "defaults": defaults, "queues": queues})
    rules = config.queue_at("zed").rules
    assert (rules.slots, rules.idle_yield, rules.policy) == (2, math.inf, "fifo")
    assert (rules.aging_after_grants, rules.aging_after, rules.lease_ttl, rules.warn_after) == (5, 2, 9, 7)
    assert config.queue_at("https://LLM.example.org/v1/").name == config.queue_at("http://gpu.lan").name == "pair"
    assert (config.queues["pair"].rules.enabled, config.queue_at("new").rules.lease_ttl) == (False, 9)
    assert (config.file.server.idle_exit, str(config.log_file)) == (1.5, "/var/log/q.jsonl")
    assert (config.file.clients.fail_open, config.file.clients.blocking_tools) == (False, ("x",))


def test_maitre_toml_wins_where_they_disagree(home):
    toml = '[server]\nidle_exit = 0\n[providers.mine]\nbase_url = "http://192.168.1.9:8001"\n[queues.mine]\nslots = 4'
    toml += '\n[providers.paid]\nbase_url = "https://other.example.org"'
    theirs = {
        "defaults": {"daemonIdleExitMs": 5, "maxStreams": 2},
        "queues": {"zed": {"policy": "fifo", "enabled": False}},
    }
    config = load(home, theirs, toml)
    rules = config.queue_at("zed").rules
    assert (list(config.queues), rules.slots, rules.policy, rules.enabled) == (["mine", "paid"], 4, "fifo", True)
    assert (config.file.server.idle_exit, config.queues["paid"].rules.slots) == (0, None)


def test_a_mistake_in_llm_queue_json_names_that_file_and_its_path(home):
    with pytest.raises(ConfigError, match=r"llm-queue\.json: queues\.zed\.maxStream: unknown key; did you mean"):
        load(home, {"queues": {"zed": {"maxStream": 2}}})


async def test_saving_llm_queue_json_takes_effect_at_once(serve, provider):
    gateway = await serve(None, "--upstream", provider.url)
    (gateway.home / "llm-queue.json").write_text(json.dumps({"queues": {provider.url: {"maxStreams": 5}}}))
    await until(lambda: "Reloaded" in gateway.output())
    assert [queue["slots"] for queue in (await gateway.status())["queues"]] == [5]
