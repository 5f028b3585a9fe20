"""`python -m devtools.dashboard`: remakes docs/dashboard.png, from a real gateway under made-up traffic."""

import asyncio
import contextlib
import random
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
from aiohttp import web

from devtools import Unavailable, servers
from devtools.browser import chromium, strict_page

PICTURE = Path(__file__).parent.parent / "docs" / "dashboard.png"
MOST_BYTES = 150_000
LOCAL, CLOUD = "qwen3-coder", "gpt-5"
CONFIG = """
[providers.gpu]
base_url = "{url}/gpu/v1"
[providers.openai]
base_url = "{url}/openai/v1"
self_hosted = false
[queues.gpu]
slots = 2
idle_yield = "2s"
[queues.openai]
slots = 3
limits = [{{ requests = 26, per = "1m" }}, {{ tokens = 2000000, per = "1m" }}]
[prices."gpt-5"]
input = 1.25
output = 10
cache_read = 0.125
[[budgets]]
name = "agents"
caller = "agent:*"
usd = 5
"""
# When it starts, its caller, its session, its priority, its model, and how many calls it makes.
SESSIONS = [
    (0, "user:ada", "fix-login", "interactive", LOCAL, 5),
    (1, "agent:review", "pr-482", "child", LOCAL, 4),
    (3, "cron:digest", "morning-news", "background", LOCAL, 2),
    (7, "agent:tests", "flaky-suite", "child", LOCAL, 5),
    (13, "user:bob", "explain-trace", "interactive", LOCAL, 3),
    (19, "user:ada", "write-docs", "interactive", LOCAL, 9),
    (21, "agent:review", "pr-483", "child", LOCAL, 9),
    (23, "agent:tests", "coverage", "child", LOCAL, 9),
    (26, "cron:digest", "weekly-report", "background", LOCAL, 9),
    (0, "agent:research", "pricing-survey", "child", CLOUD, 99),
    (2, "agent:triage", "inbox", "background", CLOUD, 99),
    (11, "user:bob", "design-notes", "interactive", CLOUD, 3),
]


async def provider(request: web.BaseRequest) -> web.Response:
    """It takes as long as the call says, and finds all but the end of a session's prompt in its cache."""
    if request.method == "GET":
        model = LOCAL if request.path.startswith("/gpu/") else CLOUD
        return web.json_response({"data": [{"id": model}]}, status=200 if request.path.endswith("/models") else 404)
    body = await request.json()
    await asyncio.sleep(body["seconds"])
    prompt = 24_000 + 2_000 * body["turn"]
    cached = {"cached_tokens": prompt - 2_000 if body["turn"] else 9_000}
    usage = {"prompt_tokens": prompt, "completion_tokens": 900, "prompt_tokens_details": cached}
    choice = {
        "message": {"role": "assistant", "content": "…"},
        "finish_reason": "stop" if body["last"] else "tool_calls",
    }
    return web.json_response({"choices": [choice], "usage": usage})


async def converse(
    http: aiohttp.ClientSession, start: float, caller: str, session: str, priority: str, model: str, calls: int
) -> None:
    chance = random.Random(session)
    labels = {"x-maitre-caller": caller, "x-maitre-session": session, "x-maitre-priority": priority}
    await asyncio.sleep(start)
    for turn in range(calls):
        script = {"seconds": chance.uniform(1, 2.4), "turn": turn, "last": turn == calls - 1}
        body = {"model": model, "max_tokens": 1000, "messages": [{"role": "user", "content": session}]} | script
        async with http.post("/v1/chat/completions", json=body, headers=labels) as reply:
            await reply.read()
        await asyncio.sleep(chance.uniform(0.3, 0.9))
    await http.post(f"/maitre/sessions/{session}/release")


@contextlib.asynccontextmanager
async def busy_gateway(more_config: str = "") -> AsyncIterator[servers.Server]:
    runner = web.ServerRunner(web.Server(provider, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    config = (CONFIG + more_config).format(url=f"http://127.0.0.1:{runner.addresses[0][1]}")
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        gateway = await asyncio.to_thread(stack.enter_context, servers.gateway(config))
        http = await stack.enter_async_context(aiohttp.ClientSession(gateway.url, raise_for_status=True))
        question = {"model": "tier:user", "messages": [{"role": "user", "content": "May I merge the schema change?"}]}
        await http.post(
            "/maitre/jobs", json={"endpoint": "/v1/chat/completions", "body": question, "caller": "agent:review"}
        )
        async with asyncio.TaskGroup() as group:
            sessions = [group.create_task(converse(http, *session)) for session in SESSIONS]
            await asyncio.sleep(28)
            yield gateway
            for session in sessions:
                session.cancel()


async def main() -> None:
    size = {"width": 1200, "height": 600}
    async with chromium() as browser, busy_gateway() as gateway, strict_page(browser, viewport=size) as page:
        await page.goto(gateway.url)
        await page.evaluate("document.body.style.fontFamily = 'Roboto, system-ui'")  # a server's own font is wide
        await page.get_by_text("waits for the rate limit").first.wait_for()
        image = await page.screenshot(full_page=True)
    if len(image) > MOST_BYTES:
        sys.exit(f"The picture has {len(image):,} bytes, which is above {MOST_BYTES:,}.")
    PICTURE.write_bytes(image)
    print(f"Wrote {PICTURE} ({len(image):,} bytes).")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except Unavailable as error:
        sys.exit(str(error))
