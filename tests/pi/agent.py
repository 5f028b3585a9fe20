"""A real pi process, driven through its RPC mode, and what a stand-in model says to it."""

import asyncio
import json

from tests.harness import until
from tests.standin import sse, streaming


def models(**urls):
    usual = {"api": "openai-completions", "apiKey": "pi-key", "models": [{"id": "m"}]}
    return {"providers": {name: {"baseUrl": url} | usual for name, url in urls.items()}}


def bash(command):
    """A behaviour: a reply that asks pi to run a command."""
    call = {"index": 0, "id": "t1", "function": {"name": "bash", "arguments": json.dumps({"command": command})}}
    return streaming(
        sse({"choices": [{"delta": {"role": "assistant", "tool_calls": [call]}}]}),
        sse({"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}),
        b"data: [DONE]\n\n",
    )


def prompts(provider):
    """The last prompt in each call that the stand-in got."""
    said = ([each for each in seen.body["messages"] if each["role"] == "user"][-1]["content"] for seen in provider.seen)
    return [content if isinstance(content, str) else content[0]["text"] for content in said]


def queued(seen):
    """Whether a call came through the gateway."""
    return "via" in seen.headers


class Agent:
    def __init__(self, process):
        self.process, self.records, self._asked, self._runs = process, [], 0, 0
        self.reading = asyncio.create_task(self._read())

    def of(self, kind):
        return [record for record in self.records if kind in (record["type"], record.get("method"))]

    @property
    def notices(self):
        return [record["message"] for record in self.of("notify")]

    @property
    def status(self):
        return next((record.get("statusText") for record in reversed(self.of("setStatus"))), None) or ""

    async def ask(self, kind, **fields):
        id = self._asked = self._asked + 1
        self.process.stdin.write(json.dumps({"id": str(id), "type": kind, **fields}).encode() + b"\n")
        [reply] = await until(lambda: [each for each in self.of("response") if each["id"] == str(id)], 60)
        assert reply["success"], reply
        return reply

    async def begin(self, text):
        self._runs += 1
        await self.ask("prompt", message=text)

    async def finish(self):
        """The run's last reply."""
        await until(lambda: len(self.of("agent_settled")) == self._runs, 60)
        return (await self.ask("get_last_assistant_text")).get("data", {}).get("text")

    async def run(self, text):
        await self.begin(text)
        return await self.finish()

    async def command(self, text):
        """What a slash command showed."""
        await self.ask("prompt", message=text)
        return self.notices[-1]

    async def _read(self):
        async for line in self.process.stdout:
            self.records.append(json.loads(line))
