"""Mixed calls, streams, jobs, cancellations, reloads and upstream faults, for half an hour. Usage: [MINUTES]."""

import asyncio
import contextlib
import itertools
import json
import random
import sqlite3
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import psutil
import uvloop
from aiohttp import web

from benchmarks.payloads import COMPLETION, chat_body
from benchmarks.report import table, verdict
from benchmarks.upstream import CHAT, END, WORD, open_stream, upstream
from devtools.servers import Server, gateway

CLIENTS = 12
ASKED = json.loads(chat_body(2000))
TASKS = """
import asyncio, pathlib

async def count():
    pathlib.Path("tasks").write_text(str(len(asyncio.all_tasks())))
    return []
"""


def config(url: str, slots: int) -> str:
    return f"""[server]\ncost_sources = ["tasks:count"]\nkeep_jobs = "30s"\nlog_file = "events.jsonl"
[providers.bench]\nbase_url = "{url}/v1"\nself_hosted = false\ntimeout = "2s"
[queues.bench]\nslots = {slots}\nwarm = true\nturn_grace = "20ms"\nlimits = [{{ requests = 2000, per = "5s" }}]
[[budgets]]\nusd = 1000000\n"""


class Soak:
    server: Server

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self.counts = Counter[str]()
        self._http = http
        self._random = random.Random(10)

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        self.counts["upstream"] += 1
        streams, fate = (await request.json()).get("stream"), self._random.random()
        await asyncio.sleep(5 if fate < 0.002 else self._random.uniform(0, 0.05))
        if fate < 0.02:
            return web.json_response({"error": {"message": "No"}}, status=429 if fate < 0.003 else 500)
        if not streams and fate > 0.03:
            return web.json_response(COMPLETION)
        stream = await open_stream(request)
        with contextlib.suppress(ConnectionError):
            for _ in range(5 * bool(streams)):
                await stream.write(WORD)
                await asyncio.sleep(0.005)
            await stream.write(END if fate > 0.03 else b"")  # else it breaks off
        return stream

    async def call(self, name: str) -> None:
        chance, headers = self._random.random, {"x-maitre-caller": f"agent:{self._random.randrange(20)}"}
        for header, share in (("x-maitre-session", 0.5), ("Idempotency-Key", 0.2)):
            headers |= {header: name} if chance() < share else {}
        asked = ASKED | {"stream": chance() < 0.5, "messages": [*ASKED["messages"], {"role": "user", "content": name}]}
        try:
            async with (
                asyncio.timeout(chance() * 0.1 if chance() < 0.15 else None),
                self._http.post(self.server.url + CHAT, json=asked, headers=headers) as reply,
            ):
                await reply.read()
            self.counts["answered"] += 1
        except TimeoutError:
            self.counts["left"] += 1

    async def run_jobs(self) -> None:
        ids = [job["id"] for job in await self.ask("POST", "jobs", [{"body": ASKED}] * 30)]
        await self.ask("POST", "jobs/cancel", {"ids": self._random.sample(ids, 5)})
        self.counts["jobs"] += len(ids)
        for id in ids:
            self.counts["jobs ended"] += bool((await self.ask("GET", f"jobs/{id}?wait=120"))["finished"])

    async def ask(self, method: str, path: str, body: object = None) -> Any:
        async with self._http.request(
            method, f"{self.server.url}/maitre/{path}", json=body, raise_for_status=True
        ) as reply:
            return await reply.json()

    def sample(self) -> tuple[float, float, float]:
        process = psutil.Process(self.server.process.pid)
        return process.memory_info().rss / 1e6, int((self.server.home / "tasks").read_text() or 0), process.num_fds()


async def main(minutes: float) -> None:
    async def keep_on(work: Callable[[int], Awaitable[None]]) -> None:
        for turn in itertools.count():
            if time.monotonic() > end:
                return
            await work(turn)

    async def reload_and_sample(turn: int) -> None:
        await asyncio.sleep(5)
        (soak.server.home / "maitre.toml").write_text(config(url, 6 + turn % 5))
        samples.append(soak.sample())

    samples: list[tuple[float, float, float]] = []
    async with aiohttp.ClientSession() as http, upstream((soak := Soak(http)).answer) as url:
        with gateway(config(url, 8), prepare=_add_task_counter) as soak.server:
            end, names = time.monotonic() + minutes * 60, (f"call {n}" for n in itertools.count())
            calls = [keep_on(lambda _: soak.call(next(names))) for _ in range(CLIENTS)]
            await asyncio.gather(*calls, keep_on(lambda _: soak.run_jobs()), keep_on(reload_and_sample))
            await asyncio.sleep(5)
            held, output = float((await soak.ask("GET", "spend"))["held_usd"]), soak.server.output()
            [queue] = (await soak.ask("GET", "status"))["queues"]
            with contextlib.closing(sqlite3.connect(soak.server.home / "spend.db")) as db:
                (sent,) = db.execute("SELECT count(*) FROM ledger WHERE calls OR status").fetchone()
    counts, third = soak.counts, len(samples) // 3
    rows = []
    for name, values in zip(("MB", "Tasks", "Open files and sockets"), zip(*samples, strict=True), strict=True):
        before, after = median(values[third:-third]), median(values[-third:])
        rows.append(
            verdict(f"{name}, last third: {after:.0f} ÷ middle third: {before:.0f}", after / before, at_most=1.1)
        )
    rows.append(
        verdict(
            f"Attempts, upstream: {counts['upstream']:,} against the ledger: {sent:,}",
            abs(counts["upstream"] - sent),
            at_most=0,
        )
    )
    rows.append(
        verdict(f"Jobs that never ended, of {counts['jobs']:,}", counts["jobs"] - counts["jobs ended"], at_most=0)
    )
    left_over = held + len(queue["holders"]) + queue["depth"] + output.count("Traceback")
    rows.append(verdict("Holds, slots, waiters and tracebacks at the end", left_over, at_most=0))
    print(f"{minutes:g} minutes: {counts['answered']:,} calls answered, {counts['left']:,} left.\n")
    print(table(["Soak", "Measured", "Target", "Result"], rows))


def _add_task_counter(home: Path) -> None:
    (home / "tasks.py").write_text(TASKS)


if __name__ == "__main__":
    uvloop.run(main(float(sys.argv[1]) if sys.argv[1:] else 30))
