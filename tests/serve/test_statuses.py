"""A status and a `param` come from an error's code or type. The words of its message decide nothing."""

import pytest

from rayresume.core.runner import Sample
from rayresume.errors import ErrorCode
from tests.instant import InstantRunner
from tests.serve.local import Local

URL = "/v1/completions"


@pytest.fixture(scope="module")
def server(llama):
    with Local(llama, options={"min_new_tokens": 3}) as local:
        yield local


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    ("sample", "status"),
    [
        (Sample(error="Other words.", error_code=ErrorCode.NO_TOKEN), 400),
        (Sample(error="No token can be chosen, says a message with no code."), 500),
    ],
)
def test_the_status_of_a_failed_request_follows_its_code(llama, monkeypatch, replicas, sample, status):
    run = InstantRunner.run

    def fail(runner, spans, rows):
        return [sample] * len(spans) if runner.last else run(runner, spans, rows)

    monkeypatch.setattr(InstantRunner, "run", fail)
    with Local(llama, settings={"replicas": replicas}) as server:
        reply = server.ask(URL, {"prompt": "a"})
    assert reply.status == status
    assert sample.error in reply.json["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"adapter": "seed", "seed": 1}, "adapter"),
        ({"num_beams": 3, "num_beam_groups": 2}, "num_beam_groups"),
        ({"max_tokens": 2}, "max_new_tokens"),  # It conflicts with an option of the server's.
    ],
)
def test_the_param_is_the_option_at_fault_that_the_client_sent(server, fields, param):
    reply = server.ask(URL, {"prompt": "a"} | fields)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)


def test_a_clients_text_in_a_message_is_not_taken_for_the_param(server):
    choice = {"type": "function", "function": {"name": "seed"}}
    body = {"messages": [{"role": "user", "content": "a"}], "seed": 1, "tool_choice": choice}
    error = server.ask("/v1/chat/completions", body).json["error"]
    assert "seed" in error["message"]
    assert error["param"] == "tool_choice"
