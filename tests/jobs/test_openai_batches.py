import asyncio
import json
import random
import sqlite3
from contextlib import closing

import aiohttp
import openai
import pytest

from tests.harness import chat, one_queue, until
from tests.jobs import batching
from tests.jobs.batch_standins import jsonl
from tests.jobs.batching import both_databases, config, crash, made
from tests.jobs.work import counts, said, saying, until_counts
from tests.money.paid import entries, metered
from tests.standin import CHAT, refusing

api, database_url = batching.api, batching.database_url


def line(name, **fields):
    return {"custom_id": name, "method": "POST", "url": CHAT, "body": chat(name, **fields)}


def sdk(gateway, key="none", prefix=""):
    url = f"{gateway.url}{prefix}/v1"
    return openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


async def upload(client, lines, **options):
    data = lines if isinstance(lines, bytes) else jsonl(lines)
    return await client.files.create(file=("in.jsonl", data), purpose="batch", **options)


async def start(client, lines, endpoint=CHAT, **options):
    file = lines if isinstance(lines, str) else (await upload(client, lines)).id
    return await client.batches.create(input_file_id=file, endpoint=endpoint, completion_window="24h", **options)


async def finish(client, batch):
    async def met():
        found = await client.batches.retrieve(batch.id)
        return found if found.status in ("completed", "failed", "expired", "cancelled") else None

    return await until(met, 80)


async def read(client, file):
    lines = [json.loads(text) for text in (await client.files.content(file)).content.splitlines()]
    assert len({each["custom_id"] for each in lines}) == len(lines)
    return {each["custom_id"]: each for each in lines}


def query(gateway, sql):
    with closing(sqlite3.connect(gateway.home / "queue.db")) as db, db:
        return db.execute(sql).fetchall()


@both_databases
async def test_the_sdks_batch_calls_work_against_a_local_server(serve, provider):
    gateway = await serve(one_queue(provider.url, rest="[server]\nkeep_jobs = 0.2"))
    provider.usual, provider.script = saying(said), [refusing(400, message="Too long", code="context")]
    names = ["bad", "naïve\n\0'", "x" * 512, "streamed"]
    lines = [*map(line, names[:3]), line("streamed", stream=True, user="u" * 2_500_000)]
    data = b"\xef\xbb\xbf" + jsonl(lines).replace(b"\n", b"\r\n\r\n").strip()
    async with sdk(gateway) as client:
        file = await upload(client, data)
        assert (file.bytes, file.filename, file.expires_at - file.created_at) == (len(data), "in.jsonl", 30 * 86400)
        assert await client.files.retrieve(file.id) == file and (await client.files.content(file.id)).content == data
        batch = await start(client, file.id, metadata={"run": "7"})
        assert (batch.status, batch.output_file_id) == ("validating", None)
        batch = await finish(client, batch)
        assert (batch.status, batch.metadata) == ("completed", {"run": "7"}) and batch.completed_at >= batch.created_at
        assert batch.request_counts.to_dict() == {"total": 4, "completed": 3, "failed": 1}
        await until_counts(gateway)  # the files outlive the jobs
        output, errors = await read(client, batch.output_file_id), await read(client, batch.error_file_id)
        answers = {name: each["response"]["body"]["choices"][0]["message"]["content"] for name, each in output.items()}
        assert answers == {name: name for name in names[1:]} and output["streamed"]["error"] is None
        refused = errors["bad"]["response"]
        assert (refused["status_code"], refused["body"]["error"]["message"]) == (400, "Too long")
        second = await finish(client, await start(client, [line("a")]))
        assert second.error_file_id is None and (await client.batches.cancel(second.id)).status == "completed"
        assert [each.id async for each in client.batches.list(limit=1)] == [second.id, batch.id]
        inputs = [each.id async for each in client.files.list(purpose="batch", order="asc", limit=1)]
        assert inputs == [file.id, second.input_file_id] and len((await client.files.list()).data) == 5
        assert (await client.files.delete(file.id)).deleted and len((await client.files.list()).data) == 4
        with pytest.raises(openai.NotFoundError):
            await client.files.content(file.id)
        with pytest.raises(openai.BadRequestError):
            await start(client, batch.output_file_id)


async def test_bad_lines_are_named_by_number_and_nothing_runs(serve, provider):
    gateway = await serve(one_queue(provider.url, rest='[server]\nmax_body = "10KB"'))
    bad = [
        line("a"),
        line("b") | {"url": "/v1/embeddings"},
        line("c") | {"body": []},
        {"body": chat()},
        line("d", model="tier:agent_headless"),
        line("e", user="u" * 20_000),
        line(""),
    ]
    async with sdk(gateway) as client:
        batch = await finish(client, await start(client, jsonl([line("a")]) + b"\n{oops\n\xff\n" + jsonl(bad)))
        assert batch.status == "failed" and [error.line for error in batch.errors.data] == list(range(3, 12))
        assert batch.errors.data[2].message == "Line 5: Line 1 has the same custom_id"
        assert (await finish(client, await start(client, b""))).errors.data[0].code == "empty_file"
        assert len((await finish(client, await start(client, b"no\n" * 500))).errors.data) == 100
        [error] = (await finish(client, await start(client, [line(str(n)) for n in range(50_002)]))).errors.data
        assert (error.line, error.code) == (50_001, "too_large")
    assert not provider.seen and not await counts(gateway)


async def test_bad_requests_are_refused_and_leave_nothing(serve, provider):
    gateway = await serve(one_queue(provider.url))
    async with sdk(gateway) as client:
        file = await upload(client, [line("a")], expires_after={"anchor": "created_at", "seconds": 3600})
        assert file.expires_at - file.created_at == 3600
        for attempt in (
            client.files.create(file=("in.jsonl", b"{}"), purpose="fine-tune"),
            upload(client, b"{}", expires_after={"anchor": "created_at", "seconds": 10**8}),
            start(client, file.id, "/v1/moderations"),
            start(client, file.id, metadata={"n": "x" * 513}),
            start(client, file.id, extra_headers={"x-maitre-priority": "soon"}),
            start(client, "file-\0"),
            client.batches.list(limit=0),
        ):
            with pytest.raises(openai.BadRequestError):
                await attempt
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'
    for kind, data in [("; boundary=b", head + b"cut"), ("; boundary=b", b"--b\r\n\xff\r\n\r\n"), ("", head)]:
        headers = {"content-type": "multipart/form-data" + kind}
        assert (await gateway.request("POST", "/v1/files", data=data, headers=headers)).code == "invalid_request"
    assert (await gateway.request("POST", "/v1/files", json={})).code == "invalid_request"

    async def endless():
        yield head
        for _ in range(202):
            yield b"x" * 2**20

    headers = {"content-type": "multipart/form-data; boundary=b"}
    assert (await gateway.request("POST", "/v1/files", data=endless(), headers=headers)).code == "too_large"
    await until(lambda: query(gateway, "SELECT DISTINCT file FROM file_parts") == [(file.id,)])
    query(gateway, "UPDATE files SET size = 2 * 1024 * 1024 * 1024")
    async with sdk(gateway) as client, sdk(gateway, prefix="/with/caller=other") as other:
        with pytest.raises(openai.APIStatusError, match="Delete some files"):
            await upload(client, b"{}")
        await upload(other, b"{}")


async def test_files_and_batches_are_their_callers_own(serve, provider, monkeypatch):
    for name in ("ann", "bob"):
        monkeypatch.setenv(name.upper(), f"{name}-secret")
    keys = "".join(f'[[keys]]\nkey_env = "{name.upper()}"\ncaller = "{name}"\n' for name in ("ann", "bob"))
    gateway = await serve(metered(provider.url, 'usd = 1\ncaller = "ann"', rest=keys))
    async with sdk(gateway, "ann-secret") as ann, sdk(gateway, "bob-secret", "/with/caller=ann") as bob:
        once = {"extra_headers": {"Idempotency-Key": "k"}}
        batch = await finish(ann, await start(ann, [line("a", max_tokens=10), line("dear", max_tokens=5000)], **once))
        assert (await start(ann, batch.input_file_id, **once)).id == batch.id
        with pytest.raises(openai.UnprocessableEntityError):
            await start(ann, [line("b")], **once)
        for attempt in (
            bob.batches.retrieve(batch.id),
            bob.batches.cancel(batch.id),
            bob.files.retrieve(batch.input_file_id),
            bob.files.content(batch.output_file_id),
            bob.files.delete(batch.input_file_id),
            start(bob, batch.input_file_id),
        ):
            with pytest.raises(openai.NotFoundError):
                await attempt
        assert not (await bob.files.list()).data and not (await bob.batches.list()).data
        assert (await read(ann, batch.error_file_id))["dear"]["response"]["status_code"] == 402
    assert len((await gateway.admin("GET", "/v1/batches")).json["data"]) == 1
    assert [entry["caller"] for entry in await entries(gateway)] == ["ann"]
    assert not any(b"-secret" in file.read_bytes() for file in gateway.home.glob("queue.db*"))


@both_databases
async def test_cancelling_keeps_what_ran_and_lets_the_running_job_finish(serve, provider):
    gateway, gate = await serve(one_queue(provider.url)), provider.gate()
    async with sdk(gateway) as client:
        batch = await start(client, [line(str(n)) for n in range(3500)])
        await until(lambda: provider.running)
        await client.files.delete(batch.input_file_id)
        assert (await client.batches.cancel(batch.id)).status == "cancelling"

        async def only_one_left():
            return (await client.batches.retrieve(batch.id)).request_counts.failed == 3499

        await until(only_one_left)
        gate.open()
        batch = await finish(client, batch)
        errors = await read(client, batch.error_file_id)
        assert (batch.status, list(await read(client, batch.output_file_id))) == ("cancelled", ["0"])
        assert len(errors) == 3499 and {each["error"]["code"] for each in errors.values()} == {"batch_cancelled"}
    assert len(provider.seen) == 1


async def test_batches_and_files_are_bounded_in_number_and_age(serve, provider):
    gateway = await serve(one_queue(provider.url))
    async with sdk(gateway) as client:
        file = await upload(client, [line("a", model="tier:user")])
        batches = [await start(client, file.id) for _ in range(100)]
        with pytest.raises(openai.RateLimitError, match="100 unfinished"):
            await start(client, file.id)
        await until_counts(gateway, needs_input=100)
        query(gateway, "UPDATE batches SET expires = created")
        batch = await finish(client, batches[-1])
        assert batch.status == "expired" and batch.expired_at
        assert (await read(client, batch.error_file_id))["a"]["error"]["code"] == "batch_expired"
    await until(lambda: not query(gateway, "SELECT 1 FROM batches WHERE finished IS NULL"))
    for table, column in (("batches", "finished"), ("files", "expires")):
        query(gateway, f"UPDATE {table} SET {column} = {column} - 31 * 86250000")
    await gateway.restart()
    tables = ("batches", "batch_lines", "files", "file_parts")
    await until(lambda: not any(query(gateway, f"SELECT 1 FROM {table}") for table in tables))


async def test_a_batch_survives_kills_at_every_stage(serve, provider):
    gateway, provider.usual = await serve(one_queue(provider.url, "slots = 4")), saying(said)
    names = [str(n) for n in range(2500)]

    async def half_a_file():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n' + b"x" * 2**21
        await until(lambda: query(gateway, "SELECT 1 FROM file_parts"))
        gateway.process.kill()
        await asyncio.Event().wait()

    with pytest.raises(aiohttp.ClientError):
        headers = {"content-type": "multipart/form-data; boundary=b"}
        await gateway.request("POST", "/v1/files", data=half_a_file(), headers=headers)
    await gateway.restart()
    async with sdk(gateway) as client:
        assert not (await client.files.list()).data
        batch = await start(client, map(line, names))
    await crash(gateway)
    await until(lambda: query(gateway, "SELECT 1 FROM batches WHERE next_line != 1"))
    gateway.process.kill()
    gateway.process.wait()
    query(gateway, "DELETE FROM batch_lines")  # as if it had died between making the jobs and noting them
    query(gateway, "UPDATE batches SET next_line = 1, next_byte = 0")
    await gateway.restart()
    for done in (1, 1000):
        await until(lambda done=done: query(gateway, f"SELECT 1 FROM batches WHERE completed >= {done}"), 40)
        await asyncio.sleep(random.uniform(0, 0.05))
        await crash(gateway)
    async with sdk(gateway) as client:
        output = await read(client, (await finish(client, batch)).output_file_id)
    answers = {name: each["response"]["body"]["choices"][0]["message"]["content"] for name, each in output.items()}
    assert answers == {name: name for name in names} and await counts(gateway) == {"done": 2500}
    assert len(provider.seen) <= 2500 + 4 * 4  # only what was in flight at a kill runs again


async def test_labels_can_send_a_batch_on_to_a_providers_batch_api(serve, api):
    gateway = await serve(config(api))
    async with sdk(gateway, prefix="/with/batch=only,caller=cron:digest") as client:
        batch = await start(client, [line(name, max_tokens=100) for name in "ab"])
        (await made(api, 1)).end()
        output = await read(client, (await finish(client, batch)).output_file_id)
    assert {name: api.text(each["response"]["body"]) for name, each in output.items()} == {"a": "Re: a", "b": "Re: b"}
    assert {entry["caller"] for entry in await entries(gateway)} == {"cron:digest"} and not api.seen
