"""Renders chats with transformers, for the tests of crates/text.

    python tools/template_goldens.py CORPUS

Every template in CORPUS/templates renders every chat in chats.json, and one of 2,001 messages. The
templates are other projects' files, so only a digest of each result is kept. The snippets in
snippets.json are our own, and get their text.
"""

import hashlib
import json
import sys
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

import jinja2
import tokenizers
import transformers

DATA = Path(__file__).parent.parent / "crates/text/tests/data"
NOW = datetime(2025, 3, 7, 9, 5, 1)


def render(template: str, chat: dict[str, Any]) -> str:
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE())
    )
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = NOW
        text = tokenizer.apply_chat_template(
            chat["messages"],
            tools=chat.get("tools"),
            chat_template=template,
            add_generation_prompt=chat.get("add_generation_prompt", True),
            tokenize=False,
            bos_token="<s>",
            eos_token="</s>",
            **chat.get("variables", {}),
        )
    return str(text)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def outcome(template: str, chat: dict[str, Any]) -> str:
    try:
        return digest(render(template, chat))
    except (jinja2.TemplateError, TypeError) as error:
        raised = type(error) is jinja2.TemplateError
        return f"refused:{digest(str(error))}" if raised else "failed"


def main(corpus: Path) -> None:
    chats = json.loads((DATA / "chats.json").read_text())
    roles = ["user", "assistant"] * 1000 + ["user"]
    long_chat = {"messages": [{"role": role, "content": "Some text." * 20} for role in roles]}
    for name, cases in [("digests", list(chats.values())), ("long_digests", [long_chat])]:
        lines = [
            " ".join([path.stem, *(outcome(path.read_text(), chat) for chat in cases)])
            for path in sorted((corpus / "templates").glob("*.jinja"))
        ]
        (DATA / f"{name}.txt").write_text("\n".join(lines) + "\n")

    snippets = json.loads((DATA / "snippets.json").read_text())
    texts = {snippet: render(snippet, chats["tool call"]) for snippet in snippets}
    (DATA / "snippets.json").write_text(json.dumps(texts, indent=2, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
