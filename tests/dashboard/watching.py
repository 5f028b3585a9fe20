import asyncio
import contextlib
import json

from tests.harness import chat
from tests.standin import CHAT


@contextlib.asynccontextmanager
async def viewer(gateway, key=None):
    headers = {"x-maitre-key": key} if key else {}
    async with gateway.http.get(gateway.url + "/maitre/events", headers=headers, read_bufsize=2**20) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
        yield response


async def snapshot(response, condition=lambda _: True):
    async with asyncio.timeout(30):
        async for line in response.content:
            if (
                line.startswith(b"data: ")
                and (seen := json.loads(line[6:]))["money"]
                and seen["jobs"]
                and condition(seen)
            ):
                return seen
    return None


async def new_key(gateway, caller, *flags):
    key = json.loads((await gateway.command("keys", "add", caller, "--json", *flags)).stdout)["key"]
    await asyncio.sleep(0.06)  # the gateway looks at its keys 20 times a second
    return key


async def submit(gateway, text="Hi", model="m", **fields):
    job = {"endpoint": CHAT, "body": chat(text, model=model)} | fields
    return (await gateway.admin("POST", "/maitre/jobs", json=job)).json["id"]


async def job(gateway, id):
    return (await gateway.admin("GET", f"/maitre/jobs/{id}?wait=20")).json
