"""Tests `quantmill serve` with the official `openai` client, on a real model.

python tools/server_openai.py --binary target/debug/quantmill
"""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import openai
import pydantic
from serving import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "test-key"


class Weather(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    unit: Literal["celsius", "fahrenheit"]


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    in_europe: bool


def question(text: str, **more: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": text}]
    return {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 64} | more


def test_chat(client: openai.OpenAI) -> None:
    assert [model.id for model in client.models.list()] == [MODEL]
    request = question("What is the capital of France?", logprobs=True, top_logprobs=3)
    first, again = (client.chat.completions.create(**request) for _ in range(2))
    choice = first.choices[0]
    assert "Paris" in choice.message.content and choice.finish_reason == "stop", choice
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
    assert all(it.logprob == it.top_logprobs[0].logprob < 0 for it in choice.logprobs.content)
    assert again.usage.prompt_tokens_details.cached_tokens == 32, again.usage


def test_streaming(client: openai.OpenAI) -> None:
    request = question("Tell a story.", temperature=0.8, seed=1, max_tokens=24)
    whole = client.chat.completions.create(**request)
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**request)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == whole.choices[0].message.content and len(chunks) > 10, text
    assert chunks[-1].choices[0].finish_reason == "length" and last.usage.completion_tokens == 24


def test_stop(client: openai.OpenAI) -> None:
    answer = client.completions.create(
        model=MODEL, prompt="1, 2, 3, 4,", temperature=0, max_tokens=32, stop=", 8"
    )
    choice = answer.choices[0]
    assert (choice.text, choice.finish_reason) == (" 5, 6, 7", "stop"), choice


def test_schema(client: openai.OpenAI) -> None:
    request = question("What is the capital of France? Answer in JSON.")
    message = client.chat.completions.parse(**request, response_format=Capital).choices[0].message
    assert message.parsed and message.parsed.city == "Paris", message


def test_required_tool_call(client: openai.OpenAI) -> None:
    request = question("What is the weather in Paris?", max_tokens=96)
    request["tools"] = [openai.pydantic_function_tool(Weather, name="get_weather")]
    forced: dict[str, Any] = {"tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(**request | forced) as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls" and choice.message.tool_calls, choice
    [call] = choice.message.tool_calls
    assert call.id and call.function.name == "get_weather", call
    assert Weather(**json.loads(call.function.arguments)).city == "Paris", call

    result = {"role": "tool", "tool_call_id": call.id, "content": "21 degrees"}
    request["messages"] += [choice.message, result]
    request |= {"tool_choice": "none", "max_tokens": 8}
    after = client.chat.completions.create(**request)
    assert after.choices[0].message.content and not after.choices[0].message.tool_calls


@contextmanager
def raises(kind: type[openai.APIStatusError], code: str | None, text: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert error.code == code and text in error.message, error
    else:
        raise AssertionError(f"there was no {kind.__name__}")


def test_errors(client: openai.OpenAI) -> None:
    with raises(openai.AuthenticationError, "invalid_api_key", "API key"):
        client.with_options(api_key="wrong").models.list()
    with raises(openai.NotFoundError, "model_not_found", MODEL):
        client.chat.completions.create(**question("Hi", model="another"))
    with raises(openai.BadRequestError, "context_length_exceeded", "the context holds 512"):
        client.chat.completions.create(**question("word " * 600, stream=True))
    with raises(openai.BadRequestError, None, "top-p"):
        client.chat.completions.create(**question("Hi", top_p=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", required=True)
    flags = ["--device", "cpu", "--ctx", "512", "--api-key", KEY]
    with serving(parser.parse_args().binary, MODEL, *flags) as server:
        client = openai.OpenAI(
            base_url=f"{server.url}/v1",
            api_key=KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        for name, test in list(globals().items()):
            if name.startswith("test_"):
                test(client)
                print(name, "passed", flush=True)
        server.process.terminate()
        assert server.process.wait() == 0


if __name__ == "__main__":
    main()
