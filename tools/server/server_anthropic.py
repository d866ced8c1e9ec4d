#!/usr/bin/env python3
"""Tests `quantmill serve` with the official `anthropic` client, on a real model.

    tools/server/server_anthropic.py --binary target/debug/quantmill [--model MODEL] [-- FLAGS]

The client checks every response and event against its own types.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import anthropic
import pydantic
from serving import KEY, NAME, Json, Server, run_client_tests


class Weather(pydantic.BaseModel, extra="forbid"):
    city: str = pydantic.Field(max_length=20)
    unit: Literal["celsius", "fahrenheit"]


class Capital(pydantic.BaseModel):
    city: Literal["London", "Paris", "Rome"]


def question(text: str, **more: Any) -> Json:
    return {"model": NAME, "messages": [{"role": "user", "content": text}], "max_tokens": 96} | more


def reply(client: anthropic.Anthropic, request: Json, streams: bool) -> Any:
    if not streams:
        return client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


def test_message(client: anthropic.Anthropic) -> None:
    assert [model.id for model in client.models.list()] == [NAME]
    request = question("What is the capital of France?")
    count = client.messages.count_tokens(model=NAME, messages=request["messages"]).input_tokens
    whole, streamed = (reply(client, request, streams) for streams in (False, True))
    for message in (whole, streamed):
        assert "Paris" in message.content[0].text and message.stop_reason == "end_turn", message
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
    assert streamed.usage.cache_read_input_tokens > 0
    assert whole.id == f"msg_{whole._request_id}"


def test_prefill_and_stop_sequence(client: anthropic.Anthropic) -> None:
    request = question("Count from 1 to 10.", stop_sequences=[", 8"])
    request["messages"].append({"role": "assistant", "content": "1, 2, 3, 4,"})
    for streams in (False, True):
        message = reply(client, request, streams)
        ending = message.content[0].text, message.stop_reason, message.stop_sequence
        assert ending == (" 5, 6, 7", "stop_sequence", ", 8"), message


def test_schema(client: anthropic.Anthropic) -> None:
    request = question("What is the capital of France? Answer in JSON.")
    message = client.messages.parse(**request, output_format=Capital)
    assert message.parsed_output == Capital(city="Paris"), message


def test_tool_loop(client: anthropic.Anthropic) -> None:
    tool = {"name": "get_weather", "input_schema": Weather.model_json_schema(), "strict": True}
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    for streams in (False, True):
        request = question("What is the weather in Paris?", tools=[tool, hosted])
        forced = {"type": "any", "disable_parallel_tool_use": True}
        message = reply(client, request | {"tool_choice": forced}, streams)
        [call] = message.content
        assert (message.stop_reason, call.name) == ("tool_use", "get_weather"), message
        assert Weather(**call.input).city == "Paris", call

        text = "It is 21 degrees in Paris."
        result = {"type": "tool_result", "tool_use_id": call.id, "content": text}
        request["messages"] += [
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": [result]},
        ]
        [answer] = reply(client, request | {"tool_choice": {"type": "none"}}, streams).content
        assert "21" in answer.text, answer


@contextmanager
def raises(kind: type[anthropic.APIStatusError], error_type: str, text: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        found = anthropic.types.ErrorResponse.model_validate(error.body)
        assert found.error.type == error_type and text in found.error.message, error
        assert found.request_id == error.request_id
    else:
        raise AssertionError(f"there was no {kind.__name__}")


def test_errors(client: anthropic.Anthropic) -> None:
    with raises(anthropic.AuthenticationError, "authentication_error", "API key"):
        client.with_options(api_key="wrong").models.list()
    with raises(anthropic.NotFoundError, "not_found_error", NAME):
        client.messages.create(**question("Hi", model="another"))
    with raises(anthropic.BadRequestError, "invalid_request_error", "prompt is too long"):
        reply(client, question("word " * 2000), streams=True)


def connect(server: Server) -> anthropic.Anthropic:
    return anthropic.Anthropic(
        base_url=server.url,
        api_key=KEY,
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


if __name__ == "__main__":
    run_client_tests(globals(), connect)
