"""A stand-in for the parts of Agent Zero that the plugin touches. Its model calls through the official OpenAI SDK."""

import runpy
from types import SimpleNamespace

import openai


class Extension:
    def __init__(self, agent):
        self.agent = agent


class HandledException(Exception):
    pass


class InterventionException(Exception):
    pass


class WrappedError(openai.APIError):
    """Like LiteLLM's errors: it is of the SDK's kind, but only its context says what happened."""

    def __init__(self):
        Exception.__init__(self)
        self.body = None


class Log:
    def __init__(self):
        self.shown, self.items = ["Calling"], []

    @property
    def progress(self):
        return self.shown[-1]

    def set_progress(self, text):
        self.shown.append(text)

    def log(self, **item):
        self.items.append(item)


class Model:
    def __init__(self, url, provider="maitre", **kwargs):
        self.kwargs = {"api_base": url + "/v1", "api_key": "sk-the-users-openai-key"} | kwargs
        self.a0_model_conf = SimpleNamespace(provider=provider, build_kwargs=lambda: kwargs)
        self.tries = []  # the arguments of each

    async def unified_call(self, messages, user_message="", response_callback=None, **given):
        messages += [{"role": "user", "content": user_message}] if user_message else []
        self.tries.append(given := self.kwargs | given)
        request = {name: given[name] for name in ("extra_headers", "timeout")} | {"model": "m", "messages": messages}
        create, text = given["client"].chat.completions.create, ""
        try:
            if not response_callback:
                return (await create(**request)).choices[0].message.content, ""
            async for chunk in await create(**request, stream=True):
                if delta := chunk.choices and chunk.choices[0].delta.content:
                    text += delta
                    if (stop := await response_callback(delta, text)) is not None:
                        return stop, ""  # without closing the stream
        except openai.APIError:
            raise WrappedError  # noqa: B904
        return text, ""


class Agent:
    def __init__(self, plugin, model, number=0, **settings):
        self.plugin, self.model, self.number, self.settings = plugin, model, number, settings
        self.agent_name, self.log = f"A{number}", Log()
        self.context = SimpleNamespace(id="chat", log=self.log)
        self.intervention, self.heard, self.chunks = None, [], []

    def get_chat_model(self):
        return self.model

    async def handle_intervention(self):
        if self.intervention:
            self.heard.append(self.intervention)
            self.intervention = None
            raise InterventionException

    async def extensions(self, point, **arguments):
        for path in (self.plugin / "extensions" / "python" / point).glob("*.py"):
            (kind,) = (found for found in runpy.run_path(path).values() if Extension in getattr(found, "__bases__", ()))
            await kind(self).execute(**arguments)

    async def chat(self, stop_at=None):
        async def on_chunk(chunk, whole):
            self.chunks.append(chunk)
            return whole if whole == stop_at else None

        return await self._call("chat", False, response_callback=on_chunk)

    async def utility(self, background=False):
        return await self._call("util", background)

    async def _call(self, kind, background, **arguments):
        data = {"model": self.model, "background": background}
        await self.extensions(f"{kind}_model_call_before", call_data=data)
        messages = [{"role": "system", "content": "Be brief"}]
        return (await data["model"].unified_call(messages=messages, user_message="Hi", **arguments))[0]


def modules(keys):
    """What the plugin imports from Agent Zero."""
    plugins = SimpleNamespace(get_plugin_config=lambda name, agent: agent.settings)
    return {
        "models": SimpleNamespace(get_api_key=lambda provider: keys.get(provider, "None")),
        "helpers": SimpleNamespace(plugins=plugins),
        "helpers.extension": SimpleNamespace(Extension=Extension),
        "helpers.errors": SimpleNamespace(
            HandledException=HandledException, InterventionException=InterventionException
        ),
    }
