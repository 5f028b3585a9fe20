"""`maitre jobs` and `maitre answer`."""

import json

from tests.harness import one_queue, until
from tests.jobs.work import ended, job, submit, text_of, until_counts
from tests.standin import hanging


async def test_jobs_are_listed_cancelled_retried_and_shown(serve, provider):
    gateway = await serve(one_queue(provider.url))
    provider.script.append(hanging)
    first = await submit(gateway, job("Clear \x1b[2J", caller="a"))
    await until(lambda: provider.running)
    await submit(gateway, [job(caller="b")] * 1001)
    listed = (await gateway.command("jobs", "--caller", "a")).stdout.splitlines()
    assert listed[1].split()[:3] == [first, "in_flight", "a"] and listed[2] == "1 in_flight"
    assert (await gateway.command("jobs", "cancel")).returncode == 1
    assert (await gateway.command("jobs", "cancel", "--caller", "b")).stdout == "Cancelled 1,001 jobs.\n"
    mixed = await gateway.command("jobs", "cancel", first, "job_0")
    assert (mixed.returncode, mixed.stdout) == (1, "Cancelled 1 job.\n") and "job_0: there is no such" in mixed.stderr
    [retried] = json.loads((await gateway.command("jobs", "retry", first, "--json")).stdout)["jobs"]
    assert retried["id"] == first
    await until_counts(gateway, done=1, cancelled=1001)
    assert "it is done" in (await gateway.command("jobs", "retry", first)).stderr
    shown = (await gateway.command("jobs", "show", first)).stdout
    assert shown.endswith("Request:\nClear \\x1b[2J\n\nAnswer:\nHello there\n")


async def test_a_person_answers_by_argument_or_standard_input(serve, provider):
    gateway = await serve(one_queue(provider.url))
    one, two = await submit(gateway, [job("Ship it?", {"model": "tier:user"})] * 2)
    waiting = json.loads((await gateway.command("jobs", "--status", "needs_input", "--json")).stdout)["jobs"]
    assert {each["id"] for each in waiting} == {one, two}
    assert "Give the answer" in (await gateway.command("answer", one)).stderr
    await gateway.command("answer", one, "Not", "yet")
    await gateway.command("answer", two, stdin="Ja,\nschön\n")
    assert [text_of(await ended(gateway, id)) for id in (one, two)] == ["Not yet", "Ja,\nschön"]
    assert "needs no answer" in (await gateway.command("answer", one, "Again")).stderr
