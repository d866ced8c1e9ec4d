"""Language models and their answers."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from . import _native
from ._loading import Loaded, LoadOptions, Name, loading, warn
from ._pictures import native_picture

if TYPE_CHECKING:
    from typing_extensions import Unpack

Chat: TypeAlias = str | Sequence[Mapping[str, Any]]
"""What the user says, or messages as in OpenAI's API. A message may also have `images`."""


class Options(TypedDict, total=False):
    """How an answer is generated. What is left out, or is None, gets the model's default."""

    max_tokens: int | None
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    seed: int | None
    stop: str | Sequence[str]
    adapter: str | None
    """The name of one of the model's adapters."""
    logprobs: int | None
    """Gives `Answer.logprobs`, and this many of the likeliest tokens, up to 20."""
    schema: Mapping[str, Any] | str
    """A JSON schema that the text must match."""
    regex: str
    choice: Sequence[str]
    grammar: str
    """A grammar in GBNF or Lark."""
    tools: Sequence[Mapping[str, Any]]
    """Functions as in OpenAI's API, each with its `name`, `description` and `parameters`."""
    tool_choice: str
    """auto, none, required, or the name of a function."""
    reasoning: bool | str
    """Whether the model reasons first, or with what effort."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object, unless the answer was cut off within it."""


class Answer(Loaded[_native.Answer]):
    """An iterator over pieces of text. Its properties tell what has been read so far."""

    def __iter__(self) -> Answer:
        return self

    def __next__(self) -> str:
        try:
            piece = self._native.read()
        except BaseException:
            self.stop()
            raise
        if piece is None:
            raise StopIteration
        return piece

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Answer(text={self.text!r}, finish={self.finish!r})"

    def stop(self) -> None:
        """Stops the generation. So does letting go of the answer."""
        self._native.stop()

    @property
    def text(self) -> str:
        return self._native.text()

    @property
    def reasoning(self) -> str:
        return self._native.reasoning()

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(*call) for call in self._native.calls()]

    @property
    def ids(self) -> list[int]:
        """The tokens, an end token included."""
        return self._native.ids()

    @property
    def logprobs(self) -> list[float]:
        """The log-probability of each of `ids`, with the option `logprobs`."""
        return [sampled for sampled, _ in self._native.logprobs()]

    @property
    def top_logprobs(self) -> list[dict[int, float]]:
        """The likeliest tokens in the place of each."""
        return [dict(top) for _, top in self._native.logprobs()]

    @property
    def prompt_tokens(self) -> int:
        return self._native.prompt_tokens()

    @property
    def finish(self) -> Literal["stop", "length"] | None:
        """Whether it has ended by itself, or was cut by `max_tokens` or the context."""
        return self._native.finish()

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the next message of its chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


class Model(Loaded[_native.Model]):
    """A language model. Threads may share it, and all their answers are batched."""

    def __init__(
        self,
        name: Name,
        *,
        context: int | None = None,
        parallel: int | None = None,
        adapters: Mapping[str, Name] | None = None,
        pictures: bool = False,
        **options: Unpack[LoadOptions],
    ) -> None:
        """`context` is 4,096 tokens by default, and 8 answers run in `parallel`.

        `adapters` are LoRAs by name. With `pictures`, the model's vision tower is loaded too.
        """
        named = list((adapters or {}).items())
        super().__init__(_native.Model(name, loading(options), context, parallel, named, pictures))
        warn(self._native.warnings)

    @property
    def device(self) -> str:
        return self._native.device

    @property
    def context(self) -> int:
        return self._native.context

    def chat(self, chat: Chat, **options: Unpack[Options]) -> Answer:
        """The whole reply to a chat."""
        return self.batch([chat], **options)[0]

    def stream(self, chat: Chat, **options: Unpack[Options]) -> Answer:
        """The reply to a chat, to be read piece by piece."""
        messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
        return Answer(self._native.chat(list(map(_message, messages)), _options(options)))

    def batch(self, chats: Iterable[Chat], **options: Unpack[Options]) -> list[Answer]:
        """The whole replies to many chats, which are generated together."""
        if isinstance(chats, str):
            raise TypeError("a batch is a list of chats, not one text")
        return _finished(self.stream(chat, **options) for chat in chats)

    def complete(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Answer:
        """Continues a text or its tokens, without the chat template."""
        return _finished([Answer(self._native.complete(prompt, _options(options)))])[0]

    def tokenize(self, text: str) -> list[int]:
        return self._native.tokenize(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._native.detokenize(ids)


def _finished(starting: Iterable[Answer]) -> list[Answer]:
    """Starts all, and then reads each to its end. An error or Ctrl-C stops them all."""
    answers: list[Answer] = []
    try:
        answers.extend(starting)
        for answer in answers:
            for _ in answer:
                pass
    finally:
        for answer in answers:
            answer.stop()
    return answers


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(message, Mapping) or "role" not in message:
        raise TypeError("a chat is a text, or a list of messages that each have a `role`")
    content = message.get("content") or ""
    if not isinstance(content, str):
        if any(part.get("type") != "text" for part in content):
            raise ValueError("a message's parts must be text; give its pictures as `images`")
        content = "\n".join(part["text"] for part in content)
    calls = [(call.get("id", ""), call["function"]) for call in message.get("tool_calls") or []]
    return {
        "role": message["role"],
        "content": content,
        "images": [native_picture(picture) for picture in message.get("images") or []],
        "reasoning": message.get("reasoning_content") or message.get("reasoning") or "",
        "calls": [(id, it["name"], _json(it.get("arguments", {}))) for id, it in calls],
        "call_id": message.get("tool_call_id") or "",
    }


def _options(given: Options) -> dict[str, Any]:
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    if "schema" in options:
        options["schema"] = _json(options["schema"])
    if "tools" in options:
        functions = [tool.get("function", tool) for tool in options["tools"]]
        options["tools"] = [
            (it["name"], it.get("description", ""), _json(it.get("parameters", {"type": "object"})))
            for it in functions
        ]
    return options


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
