"""The Anthropic SDK gets the same from llama.cpp through maitre as it does directly."""

import anthropic
import pytest

PROMPT = {"model": "tiny", "messages": [{"role": "user", "content": "Name three rivers."}]}
MESSAGE = PROMPT | {"max_tokens": 8, "extra_body": {"temperature": 0}}


def connect(url):
    return anthropic.Anthropic(base_url=url, api_key="made-up", max_retries=0)


@pytest.fixture
def direct(llama):
    with connect(llama.url) as client:
        yield client


@pytest.fixture
def client(llama_gateway):
    with connect(llama_gateway.url) as client:
        yield client


def test_messages(client, direct):
    expected = direct.messages.create(**MESSAGE)
    raw = client.messages.with_raw_response.create(**MESSAGE)
    reply = raw.parse()
    assert reply.content[0].text
    assert (reply.content, reply.usage) == (expected.content, expected.usage)
    assert raw.headers["x-maitre-provider"] == "upstream"


def test_messages_streamed(client, direct):
    expected = direct.messages.create(**MESSAGE)
    with client.messages.stream(**MESSAGE) as stream:
        events = list(stream)
        reply = stream.get_final_message()
    assert "".join(event.text for event in events if event.type == "text") == expected.content[0].text
    assert (events[0].type, events[-1].type) == ("message_start", "message_stop")
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 8)


def test_count_tokens(client, direct):
    counted = client.messages.count_tokens(**PROMPT).input_tokens
    assert counted == direct.messages.create(**MESSAGE).usage.input_tokens


def test_maitres_own_error_is_one_that_the_sdk_understands(client):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        client.messages.create(**MESSAGE, extra_headers={"x-maitre-priority": "soonish"})
    assert refusal.value.body["type"] == "error"
    assert refusal.value.body["error"]["code"] == "invalid_request"
