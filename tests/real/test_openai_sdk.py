"""The OpenAI SDK gets the same from llama.cpp through maitre as it does directly."""

import openai
import pytest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions

PROMPT = "Name three rivers."
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": PROMPT}], "max_tokens": 8, "temperature": 0}
COMPLETION = {"model": "tiny", "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
RESPONSE = {"model": "tiny", "input": PROMPT, "max_output_tokens": 8, "temperature": 0}


def connect(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="made-up", max_retries=0)


@pytest.fixture
def direct(llama):
    with connect(llama.url) as client:
        yield client


@pytest.fixture
def client(llama_gateway):
    with connect(llama_gateway.url) as client:
        yield client


def test_chat(client, direct):
    expected = direct.chat.completions.create(**CHAT)
    raw = client.chat.completions.with_raw_response.create(**CHAT)
    reply = raw.parse()
    assert reply.choices[0].message.content
    assert (reply.choices, reply.usage) == (expected.choices, expected.usage)
    assert raw.headers["x-maitre-provider"] == "upstream"


def test_chat_streamed(client, direct):
    expected = direct.chat.completions.create(**CHAT).choices[0]
    chunks = list(client.chat.completions.create(**CHAT, stream=True))
    assert all(chunk.choices for chunk in chunks), "a usage chunk came unasked"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.message.content
    assert chunks[-1].choices[0].finish_reason == expected.finish_reason


def test_chat_streamed_with_usage(client, direct):
    *_, last = client.chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": True})
    assert last.usage == direct.chat.completions.create(**CHAT).usage


def test_a_field_that_only_llama_cpp_knows_arrives(client):
    reply = client.chat.completions.create(**CHAT, extra_body={"grammar": 'root ::= "Nile"'})
    assert reply.choices[0].message.content == "Nile"


def test_labels_in_the_base_url(llama_gateway, direct):
    with connect(f"{llama_gateway.url}/with/caller=ci,priority=background") as labelled:
        reply = labelled.chat.completions.create(**CHAT)
    assert reply.choices == direct.chat.completions.create(**CHAT).choices


def test_an_abandoned_stream_frees_the_only_slot(client):
    endless = CHAT | {"max_tokens": None, "extra_body": {"ignore_eos": True}}
    with client.chat.completions.create(**endless, stream=True) as stream:
        next(stream)
    assert client.chat.completions.create(**CHAT).usage.completion_tokens == 8


def test_the_servers_own_error_comes_through(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(**COMPLETION | {"prompt": "river " * 10_000})
    assert refusal.value.type == "exceed_context_size_error"


def test_completions(client, direct):
    text = client.completions.create(**COMPLETION).choices[0].text
    assert text
    assert text == direct.completions.create(**COMPLETION).choices[0].text


def test_completions_streamed(client, direct):
    text = "".join(chunk.choices[0].text for chunk in client.completions.create(**COMPLETION, stream=True))
    assert text == direct.completions.create(**COMPLETION).choices[0].text


def test_responses(client, direct):
    expected = direct.responses.create(**RESPONSE)
    reply = client.responses.create(**RESPONSE)
    assert reply.output_text
    assert (reply.output_text, reply.usage) == (expected.output_text, expected.usage)


def test_responses_streamed(client, direct):
    events = list(client.responses.create(**RESPONSE, stream=True))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert text == direct.responses.create(**RESPONSE).output_text
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")


def test_embeddings(client, direct):
    request = {"model": "tiny", "input": ["a river", "a mountain"]}
    reply = client.embeddings.create(**request)
    assert [len(item.embedding) for item in reply.data] == [576, 576]
    assert reply.data == direct.embeddings.create(**request).data


def test_every_listed_model_answers(client):
    names = [model.id for model in client.models.list()]
    assert "tiny" in names
    for name in names:
        assert client.chat.completions.create(**CHAT | {"model": name}).usage.completion_tokens == 8
