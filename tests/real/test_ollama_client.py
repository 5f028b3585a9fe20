"""Ollama's own client gets the same from Ollama through maitre as it does directly."""

import ollama
import pytest

PROMPT = "Name three rivers."
OPTIONS = {"num_predict": 8, "temperature": 0, "num_thread": 1}
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": PROMPT}], "options": OPTIONS}
GENERATE = {"model": "tiny", "prompt": PROMPT, "options": OPTIONS}


@pytest.fixture
def direct(ollama_server):
    with ollama.Client(ollama_server.url) as client:
        yield client


@pytest.fixture
def client(ollama_gateway):
    with ollama.Client(ollama_gateway.url) as client:
        yield client


def test_chat(client, direct):
    reply = client.chat(**CHAT)
    assert reply.message.content
    assert reply.message == direct.chat(**CHAT).message
    assert (reply.done, reply.eval_count) == (True, 8)


def test_chat_streamed(client, direct):
    parts = list(client.chat(**CHAT, stream=True))
    assert "".join(part.message.content for part in parts) == direct.chat(**CHAT).message.content
    assert (parts[0].done, parts[-1].done, parts[-1].eval_count) == (False, True, 8)


def test_generate(client, direct):
    reply = client.generate(**GENERATE)
    assert reply.response
    assert reply.response == direct.generate(**GENERATE).response


def test_generate_streamed(client, direct):
    parts = list(client.generate(**GENERATE, stream=True))
    assert "".join(part.response for part in parts) == direct.generate(**GENERATE).response
    assert (parts[0].done, parts[-1].done, parts[-1].eval_count) == (False, True, 8)


def test_embed(client, direct):
    request = {"model": "tiny", "input": "a river", "options": OPTIONS}
    (vector,) = client.embed(**request).embeddings
    assert len(vector) == 576
    assert vector == pytest.approx(direct.embed(**request).embeddings[0], abs=1e-4)


def test_list(client, direct):
    listed = client.list()
    assert [model.model for model in listed.models] == ["tiny:latest"]
    assert listed == direct.list()


def test_show(client, direct):
    shown = client.show("tiny")
    assert shown.modelinfo["llama.block_count"] == 3
    assert shown == direct.show("tiny")


def test_a_missing_model_is_an_error_that_names_it(client):
    with pytest.raises(ollama.ResponseError, match="absent") as refusal:
        client.chat(**CHAT | {"model": "absent"})
    assert refusal.value.status_code == 404
