"""How long status takes with 10,000 waiting streams, and what viewers cost the gateway then."""

import asyncio
import contextlib
import json
import resource
import statistics
import time

import aiohttp
import psutil
from aiohttp import web

from devtools import servers

WAITERS, REQUESTS, VIEWERS, WATCH = 10_000, 40, 64, 15
CONFIG = '[providers.p]\nbase_url = "http://127.0.0.1:{}/v1"\n[queues.p]\nslots = 1\nwarm = false\nmax_depth = 100000\n'
BODY = json.dumps({"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hi"}]})


async def never_answer(request: web.BaseRequest) -> web.Response:
    if request.method == "POST":
        await asyncio.Event().wait()
    return web.Response(status=404)


async def fill(stack: contextlib.AsyncExitStack, http: aiohttp.ClientSession, port: int) -> None:
    for n in range(WAITERS + 1):
        _, writer = await asyncio.open_connection("127.0.0.1", port)
        stack.callback(writer.close)
        path = f"/with/caller=c{n % 100},session=s{n},priority={n % 3 * 50}/v1/chat/completions"
        writer.write(f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(BODY)}\r\n\r\n{BODY}".encode())
    while (await (await http.get("/maitre/status")).json())["queues"][0]["depth"] < WAITERS:
        await asyncio.sleep(0.1)


async def time_requests(http: aiohttp.ClientSession, process: psutil.Process, path: str) -> None:
    times, before = [], cpu(process)
    for _ in range(REQUESTS):
        start = time.perf_counter()
        await (await http.get(path)).read()
        times.append(1000 * (time.perf_counter() - start))
    used = 1000 * (cpu(process) - before) / REQUESTS
    print(f"| `{path}` | {statistics.median(times):.0f} ms, at worst {max(times):.0f}; {used:.0f} ms of CPU |")


async def watch(http: aiohttp.ClientSession, process: psutil.Process, viewers: int) -> None:
    async def view() -> None:
        async with http.get("/maitre/events") as response:
            async for _ in response.content.iter_any():
                pass

    before, tasks = cpu(process), [asyncio.create_task(view()) for _ in range(viewers)]
    await asyncio.sleep(WATCH)
    print(f"| {viewers} viewers | {(cpu(process) - before) / WATCH:.1%} of a core |")
    if sum(task.cancel() for task in tasks) < viewers:
        raise RuntimeError("A viewer was refused or dropped")


def cpu(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


async def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (WAITERS + 200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    runner = web.ServerRunner(web.Server(never_answer, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        gateway = await asyncio.to_thread(stack.enter_context, servers.gateway(CONFIG.format(runner.addresses[0][1])))
        stack.push_async_callback(asyncio.sleep, 1)  # for the streams to close before the gateway is stopped
        http = await stack.enter_async_context(aiohttp.ClientSession(gateway.url, raise_for_status=True))
        process = psutil.Process(gateway.process.pid)
        await fill(stack, http, int(gateway.url.rpartition(":")[2]))
        print(f"| With {WAITERS:,} waiting streams | |\n| --- | --- |")
        for path in ("/maitre/status", "/maitre/status?limit=10000", "/metrics"):
            await time_requests(http, process, path)
        for viewers in (0, VIEWERS):
            await watch(http, process, viewers)
        print(f"| Memory | {process.memory_info().rss / 2**20:.0f} MB |")


if __name__ == "__main__":
    asyncio.run(main())
