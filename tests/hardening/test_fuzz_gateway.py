"""A real gateway under broken jobs, calls and lease messages: each gets its answer, and none a traceback."""

import contextlib
import http.client
import json
import socket

import pytest
from hypothesis import example
from hypothesis import strategies as st

from devtools import servers
from maitre.core.errors import STATUS, CallError
from maitre.jobs.answers import schema_fault, validator
from tests.hardening.fuzz import altered, as_json, fuzz, or_refused
from tests.harness import chat
from tests.standin import CHAT, whole

SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "$id": "urn:example:answer",
    "properties": {"a": {"pattern": "^a"}, "b": {"$ref": "#/$defs/b"}},
    "patternProperties": {"^b": {"multipleOf": 0.5}},
    "$defs": {"b": {"enum": [1]}},
}
JOB = {"endpoint": CHAT, "body": chat(), "max_attempts": 2, "key": "k", "priority": 5, "caller": "c", "dedup": True}
JOBS = [JOB, [JOB, {"body": chat(), "max_wait": "1s"}], {"body": chat(), "schema": SCHEMA, "workspace": None}]
LEASE = {"queueKey": "http://127.0.0.1:1/v1", "sessionKey": "s", "role": "child"}
MESSAGES = [{"op": op} | LEASE for op in ("renew", "release", "cancel", "role")] + [
    {"op": "acquire", "priority": "5", "caller": "c", "group": "g", "parent": "p", "activity": True} | LEASE,
    {"op": "hello", "key": "k", "caller": "c", "run": "run_1", "parent": "p"},
    {"op": "route", "provider": "p", "url": "http://127.0.0.1:1/v1"},
]
CONTROLS = {
    ("PUT", "/maitre/budgets/b"): {"usd": 5, "per": "day", "caller": "nobody*", "each": True},
    ("POST", "/maitre/jobs/get"): {"ids": ["job_1"], "results": False},
    ("POST", "/maitre/feedback"): {"call": "call_1", "good": True},
    ("POST", "/v1/batches"): {"input_file_id": "f", "endpoint": CHAT, "output_expires_after": {"seconds": 5}},
}


@pytest.fixture(scope="module")
def gateway():
    """Its provider is a port of ours on which nothing listens, so jobs stay pending."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with servers.gateway(None, "--upstream", f"http://127.0.0.1:{closed.getsockname()[1]}/v1") as server:
            yield server


def send(gateway, method, path, body):
    """The status. A refusal has one of maitre's codes and a message that a person can read."""
    key = {"x-maitre-key": (gateway.home / "admin.token").read_text().strip()}
    with contextlib.closing(http.client.HTTPConnection(gateway.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request(method, path, body, key)
        status, data = (response := connection.getresponse()).status, response.read()
    assert "Traceback" not in gateway.output()
    if status >= 300:
        error = json.loads(data)["error"]
        assert STATUS[error["code"]] == status < 500 and 0 < len(error["message"]) < 2000
    return status


@fuzz(body=as_json(*JOBS))
def test_any_submission_is_stored_or_refused(gateway, body):
    assert send(gateway, "POST", "/maitre/jobs", body) in (202, 400, 403, 404, 422)


@fuzz(route=st.sampled_from(list(CONTROLS)), data=st.data())
def test_any_control_body_is_taken_or_refused(gateway, route, data):
    assert send(gateway, *route, data.draw(as_json(CONTROLS[route]))) in (200, 400, 404)


@fuzz(schema=altered(SCHEMA), examples=300)
@example(schema={"$ref": "http://[", "$id": "urn:example:answer"})
@example(schema={"$schema": "http://["})
@example(schema={"$ref": "#"})
@example(schema={"$ref": "#/title", "title": "no schema"})
@example(schema={"pattern": "a{99999999999}"})
@pytest.mark.filterwarnings("ignore:The metaschema")
def test_a_schema_that_was_accepted_can_judge_an_answer(schema):
    reply = whole(CHAT)
    reply["choices"][0]["message"]["content"] = '{"a": "a", "b": 1e308}'
    with or_refused(CallError):
        validator(text := json.dumps(schema).encode())
        assert isinstance(schema_fault(text, json.dumps(reply).encode()), CallError | None)


@fuzz(lines=st.lists(as_json(*MESSAGES) | st.sampled_from(MESSAGES).map(json.dumps).map(str.encode), max_size=4))
def test_the_lease_socket_answers_on_after_any_line(gateway, lines):
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(60)
        peer.connect(str(gateway.home / "maitre.sock"))
        peer.sendall(b"\n".join([*lines, b'{"op": "status"}\n']))
        with peer.makefile("rb") as replies:
            assert any(json.loads(reply)["op"] == "status" for reply in replies), gateway.output()


DEEP, LONG = b"[" * 100_000 + b"]" * 100_000, b'"%b"' % (b"ab" * 5_000_000)


@pytest.mark.parametrize("field", ["endpoint", "body", "schema", "priority", "role", "max_wait", "key", "workspace"])
@pytest.mark.parametrize("value", [DEEP, LONG, b"9" * 1_000_000], ids=["deep", "long", "digits"])
def test_a_huge_field_of_a_job_gets_a_short_refusal(gateway, field, value):
    assert send(gateway, "POST", "/maitre/jobs", b'{"body": {"model": "m"}}') == 202
    assert send(gateway, "POST", "/maitre/jobs", b'{"body": {"model": "m"}, "%b": %b}' % (field.encode(), value)) == 400


@pytest.mark.parametrize("field", ["messages", "metadata", "tools", "schema"])
def test_nesting_is_taken_to_its_stated_limit_and_beyond_it_never_breaks(gateway, field):
    def submit(depth):
        nested = b'{"not": ' * depth + b"{}" + b"}" * depth
        shape = b'{"body": {"model": "m"}, "%b": %b}' if field == "schema" else b'{"body": {"model": "m", "%b": %b}}'
        return send(gateway, "POST", "/maitre/jobs", shape % (field.encode(), nested))

    assert submit(50 if field == "schema" else 500) == 202
    assert {submit(depth) for depth in range(950, 1000)} <= {202, 400}
    assert submit(100_000) == 400
