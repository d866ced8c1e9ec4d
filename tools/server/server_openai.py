#!/usr/bin/env python3
"""Tests `quantmill serve` with the official `openai` client, on a real model.

    python tools/server/server_openai.py --binary target/debug/quantmill [--model MODEL] [-- FLAGS]

The client checks every response and event against its own types.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import openai
import pydantic
from serving import KEY, NAME, Json, Server, run_client_tests

QUESTION = "What is the weather in Paris?"
RESULT = "It is 21 degrees in Paris."


class Weather(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    unit: Literal["celsius", "fahrenheit"]


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    in_europe: bool


def question(text: str, **more: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": text}]
    return {"model": NAME, "messages": messages, "temperature": 0, "max_tokens": 64} | more


def test_chat(client: openai.OpenAI) -> None:
    assert [model.id for model in client.models.list()] == [NAME]
    request = question("What is the capital of France?", logprobs=True, top_logprobs=3)
    first, again = (client.chat.completions.create(**request) for _ in range(2))
    choice = first.choices[0]
    assert "Paris" in choice.message.content and choice.finish_reason == "stop", choice
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
    assert all(it.logprob == it.top_logprobs[0].logprob < 0 for it in choice.logprobs.content)
    cached = (again.usage.prompt_tokens - 1) // 32 * 32
    assert again.usage.prompt_tokens_details.cached_tokens == cached > 0, again.usage


def test_streaming(client: openai.OpenAI) -> None:
    request = question("Tell a story.", temperature=0.8, seed=1, max_tokens=24)
    whole = client.chat.completions.create(**request)
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**request)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == whole.choices[0].message.content and len(chunks) > 10, text
    assert chunks[-1].choices[0].finish_reason == "length" and last.usage.completion_tokens == 24


def test_stop(client: openai.OpenAI) -> None:
    # The client calls the whole route deprecated.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        answer = client.completions.create(
            model=NAME, prompt="1, 2, 3, 4,", temperature=0, max_tokens=32, stop=", 8"
        )
    choice = answer.choices[0]
    assert (choice.text, choice.finish_reason) == (" 5, 6, 7", "stop"), choice


def test_schema(client: openai.OpenAI) -> None:
    request = question("What is the capital of France? Answer in JSON.")
    message = client.chat.completions.parse(**request, response_format=Capital).choices[0].message
    assert message.parsed and message.parsed.city == "Paris", message


def test_chat_tool_loop(client: openai.OpenAI) -> None:
    def reply(request: Json, streams: bool) -> Any:
        if not streams:
            return client.chat.completions.create(**request).choices[0]
        with client.chat.completions.stream(**request) as stream:
            return stream.get_final_completion().choices[0]

    for streams in (False, True):
        tools = [openai.pydantic_function_tool(Weather, name="get_weather")]
        request = question(QUESTION, max_tokens=96, tools=tools, parallel_tool_calls=False)
        choice = reply(request | {"tool_choice": "required"}, streams)
        assert choice.finish_reason == "tool_calls", choice
        [call] = choice.message.tool_calls
        assert call.id and call.function.name == "get_weather", call
        assert Weather.model_validate_json(call.function.arguments).city == "Paris", call

        result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
        request["messages"] += [choice.message, result]
        answer = reply(request | {"tool_choice": "none"}, streams).message
        assert "21" in answer.content and not answer.tool_calls, answer


def respond(client: openai.OpenAI, streams: bool, **request: Any) -> Any:
    request.update(model=NAME, max_output_tokens=96)
    if not streams:
        return client.responses.create(**request)
    with client.responses.stream(**request) as stream:
        events = list(stream)
    assert events[-1].type in ("response.completed", "response.incomplete"), events[-1]
    text = "".join(it.delta for it in events if it.type == "response.output_text.delta")
    assert text == events[-1].response.output_text, events
    return events[-1].response


def test_responses_tool_loop(client: openai.OpenAI) -> None:
    schema = Weather.model_json_schema() | {"additionalProperties": False}
    tool = {"type": "function", "name": "get_weather", "parameters": schema, "strict": True}
    common: Json = {"tools": [tool, {"type": "web_search"}], "parallel_tool_calls": False}
    for streams in (False, True):
        first = respond(client, streams, input=QUESTION, tool_choice="required", **common)
        [call] = first.output
        assert (first.status, call.type, call.name) == ("completed", "function_call", "get_weather")
        assert Weather.model_validate_json(call.arguments).city == "Paris", call

        result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
        history = [{"role": "user", "content": QUESTION}, call, result]
        last = common | {"tool_choice": "none"}
        stored = respond(client, streams, previous_response_id=first.id, input=[result], **last)
        resent = respond(client, streams, input=history, store=False, **last)
        assert "21" in stored.output_text and "21" in resent.output_text, stored
        assert stored.usage.input_tokens == resent.usage.input_tokens
        assert client.responses.retrieve(stored.id).output_text == stored.output_text
        client.responses.delete(stored.id)


def test_responses_custom_tool(client: openai.OpenAI) -> None:
    grammar = {"type": "grammar", "syntax": "regex", "definition": "echo [a-z]{1,9}"}
    tool = {"type": "custom", "name": "shell", "description": "Runs a command", "format": grammar}
    request: Json = {"tools": [tool], "tool_choice": {"type": "custom", "name": "shell"}}
    for streams in (False, True):
        [call] = respond(client, streams, input="Run: echo hello", **request).output
        assert (call.type, call.name) == ("custom_tool_call", "shell") and "hello" in call.input, (
            call
        )


def test_responses_schema(client: openai.OpenAI) -> None:
    text = "What is the capital of France? Answer in JSON."
    response = client.responses.parse(model=NAME, input=text, text_format=Capital)
    assert response.output_parsed and response.output_parsed.city == "Paris", response
    assert response.id == f"resp_{response._request_id}"
    count = client.responses.input_tokens.count(model=NAME, input=text)
    assert response.usage and count.input_tokens == response.usage.input_tokens


@contextmanager
def raises(kind: type[openai.APIError], code: str | None, text: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert error.code == code and text in error.message, error
    else:
        raise AssertionError(f"there was no {kind.__name__}")


def test_errors(client: openai.OpenAI) -> None:
    with raises(openai.AuthenticationError, "invalid_api_key", "API key"):
        client.with_options(api_key="wrong").models.list()
    with raises(openai.NotFoundError, "model_not_found", NAME):
        client.chat.completions.create(**question("Hi", model="another"))
    with raises(
        openai.BadRequestError, "context_length_exceeded", "maximum context length is 1024"
    ):
        client.chat.completions.create(**question("word " * 2000, stream=True))
    with raises(openai.APIError, "context_length_exceeded", "exceeds the context window"):
        list(client.responses.create(model=NAME, input="word " * 2000, stream=True))
    with raises(openai.BadRequestError, None, "top-p"):
        client.chat.completions.create(**question("Hi", top_p=2))


def connect(server: Server) -> openai.OpenAI:
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key=KEY,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


if __name__ == "__main__":
    run_client_tests(globals(), connect)
