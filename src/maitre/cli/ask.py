"""`maitre ask`."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from maitre.cli.output import Caller, JsonFlag, Priority, begin, print_json, printable, said
from maitre.core.errors import MaitreError
from maitre.core.labels import path_prefix

app = typer.Typer()


@app.command()
def ask(
    prompt: Annotated[list[str] | None, typer.Argument(help="Default, or with `-`: standard input.")] = None,
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="Default: default_model, else a local one.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    caller: Caller = None,
    priority: Priority = None,
    as_json: JsonFlag = False,
) -> None:
    """Send one chat message through the queue, and print the answer."""
    from maitre.client.api import Api

    text, system = said(prompt), system and os.fsencode(system).decode(errors="replace")
    if not text.strip():
        raise MaitreError("Give a prompt, as an argument or on standard input")
    run = begin("cli:ask", caller=caller, priority=priority)
    api = Api(run.address)
    messages = [{"role": role, "content": part} for role, part in (("system", system), ("user", text)) if part]
    fields = {"model": model or _usual_model(api.call("GET", "/v1/models")), "max_tokens": max_tokens}
    body = {"messages": messages, "stream": not as_json} | {name: value for name, value in fields.items() if value}
    with api.stream("POST", path_prefix(run.labels) + "/v1/chat/completions", body, patience=None) as response:
        if as_json:
            response.read()
            print_json(response.json())
            return
        streamed = response.headers.get("content-type", "").startswith("text/event-stream")
        chunks = response.iter_bytes() if streamed else [b"data: %b\n\n" % b" ".join(response.read().splitlines())]
        for piece in _pieces(chunks):
            print(printable(piece, keep="\n\t") if sys.stdout.isatty() else piece, end="", flush=True)
        print()


def _usual_model(listing: dict[str, Any]) -> str | None:
    """None where the gateway has a default. Only a self-hosted model is picked unasked."""
    if listing.get("default_model"):
        return None
    return next((entry["id"] for entry in listing["data"] if entry.get("self_hosted")), None)


def _pieces(chunks: Iterable[bytes]) -> Iterator[str]:
    import msgspec

    from maitre.core.loose import table
    from maitre.dialects.streams import Splitter

    splitter = Splitter(sse=True)
    for chunk in chunks:
        for data in map(splitter.data, splitter.feed(chunk)):
            try:
                event = table(msgspec.json.decode(data))
            except msgspec.DecodeError:  # a keep-alive, or [DONE]
                continue
            if error := event.get("error"):
                raise MaitreError(table(error).get("message", error))
            for choice in event.get("choices") or ():
                yield table(choice.get("delta") or choice.get("message")).get("content") or ""
