#!/usr/bin/env python3
"""Runs an agent of `openai-agents`, on its default API and model name, against `quantmill serve`.

python tools/server/server_agents.py --binary target/debug/quantmill [--model MODEL] [-- FLAGS]
"""

import asyncio
from typing import Any, Literal

import agents
import openai
from serving import KEY, Server, run_client_tests

QUESTION = "What is the weather in Paris?"


async def run(server: Server, streams: bool) -> None:
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY, http_client=direct)
    agents.set_default_openai_client(client, use_for_tracing=False)
    asked = []

    def get_weather(city: Literal["London", "Paris", "Rome"]) -> str:
        """Gives the weather in a city."""
        asked.append(city)
        return f"It is 21 degrees in {city}."

    # The library forces only the first call. A model this small would not make it by itself.
    settings = agents.ModelSettings(
        tool_choice="required", parallel_tool_calls=False, max_tokens=96
    )
    tools: list[Any] = [agents.function_tool(get_weather)]
    agent = agents.Agent(name="Forecaster", tools=tools, model_settings=settings)
    result: Any
    if streams:
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert len([event async for event in result.stream_events()]) > 10
    else:
        result = await agents.Runner.run(agent, QUESTION)
    assert asked == ["Paris"] and "21" in result.final_output, (asked, result.final_output)
    await client.close()


def test_whole(server: Server) -> None:
    asyncio.run(run(server, streams=False))


def test_streamed(server: Server) -> None:
    asyncio.run(run(server, streams=True))


if __name__ == "__main__":
    # Otherwise it sends each run to OpenAI.
    agents.set_tracing_disabled(True)
    run_client_tests(globals(), lambda server: server)
