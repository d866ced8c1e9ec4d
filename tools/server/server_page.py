#!/usr/bin/env python3
"""Tests the chat page of `quantmill serve` in the Chromium on PATH, on a real model.

python tools/server/server_page.py --binary target/debug/quantmill [--screenshots FOLDER]
"""

import argparse
import http.client
import json
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from playwright.sync_api import Locator, Page, Route, expect, sync_playwright
from serving import CHAT, HOST, KEY, REAL_MODEL, ROOT, TINY_MODEL, Json, Server, serving

FIXTURES = ROOT / "crates/quantmill/tests/fixtures"
# Without these, Chromium calls its maker's servers.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
REASONING_TEMPLATE = (
    "{% for m in messages %}{{ m.content.split('</think>')[-1] }}\n{% endfor %}<think>"
)
STORY = "Write a long story about a lighthouse, in ten chapters."
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b>'
CODE = 'fn main() {\n    println!("<p>A line that is far wider than the screen of a phone</p>");\n}'
MARKDOWN = f"""## Two ways

1. Use **Rust**, with `cargo run`
2. Read [the manual](/manual), not [this](javascript:document.title=1) or ![that](/picture.png)

```rust
{CODE}
```

| Format | Bits |
|---|--:|
| Q4_K | 4.5 |

{MARKUP}"""


def button(page: Page, name: str) -> Locator:
    return page.get_by_role("button", name=name, exact=True)


def box(page: Page) -> Locator:
    return page.get_by_label("Message")


def send(page: Page, text: str) -> None:
    box(page).fill(text)
    box(page).press("Enter")


def await_end(page: Page) -> None:
    expect(button(page, "Stop")).to_be_hidden()


def await_idle(server: Server) -> None:
    deadline = time.monotonic() + 10
    while server.metrics()["vllm:num_requests_running"]:
        assert time.monotonic() < deadline, "the server goes on writing"
        time.sleep(0.1)


def start_story(page: Page) -> None:
    button(page, "New chat").click()
    send(page, STORY)
    expect(page.locator(".content")).to_contain_text(re.compile(r"(\S+\s+){5}"))


@contextmanager
def held_request(page: Page) -> Iterator[list[Route]]:
    """The test stands in for the server, where no model can be relied on for a text or a delay."""
    routes: list[Route] = []
    page.route(f"**{CHAT}", lambda route: routes.append(route))
    yield routes
    page.unroute(f"**{CHAT}")


def arrival(page: Page, routes: list[Route]) -> Route:
    while not routes:
        page.wait_for_timeout(20)
    return routes.pop()


def reply(page: Page, route: Route, delta: Json, finish: str = "stop") -> Json:
    """Answers a held request, and returns what it asked."""
    chunk = json.dumps({"model": MARKUP, "choices": [{"delta": delta, "finish_reason": finish}]})
    route.fulfill(body=f"data: {chunk}\n\ndata: [DONE]\n\n")
    await_end(page)
    return dict(route.request.post_data_json or {})


def test_key(page: Page) -> None:
    expect(page.get_by_role("alert")).to_contain_text("needs its API key")
    for wrong in ("wrong", "ключ"):
        page.get_by_label("API key").fill(wrong)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("key is wrong")
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    # The embedder cannot chat, and this model cannot see.
    expect(page.locator("#model option")).to_have_text(["smol"])
    expect(button(page, "Add a picture")).to_be_hidden()


def test_double_click_gives_one_answer(page: Page) -> None:
    page.get_by_label("System prompt").fill("You answer briefly.")
    page.get_by_label("Temperature").fill("0")
    box(page).fill("What is the capital of France?")
    with page.expect_request(f"**{CHAT}") as sent:
        button(page, "Send").dblclick()
    body = sent.value.post_data_json or {}
    assert body["model"] == "smol" and body["messages"][0]["content"] == "You answer briefly."
    await_end(page)
    expect(page.locator(".content")).to_contain_text(["Paris"])
    expect(page.locator(".figures")).to_contain_text(re.compile(r"\d+ tokens · [\d.]+ tok/s"))
    expect(page.locator("article")).to_have_count(2)
    expect(page.locator(".ending")).to_be_empty()
    expect(box(page)).to_be_focused()


def test_reload_and_undo(page: Page) -> None:
    box(page).fill("A draft")
    button(page, "New chat").dblclick()
    expect(page.locator("article")).to_have_count(0)
    page.reload()
    button(page, "Previous chat").click()
    page.reload()
    expect(page.locator(".content")).to_contain_text("Paris")
    expect(box(page)).to_have_value("A draft")
    expect(page.get_by_label("System prompt")).to_have_value("You answer briefly.")
    expect(page.get_by_label("Temperature")).to_have_value("0")
    expect(page.locator("#model")).to_have_value("smol")


def test_stop_by_keyboard(page: Page, server: Server) -> None:
    start_story(page)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".ending")).to_have_text("Stopped.")
    expect(box(page)).to_be_focused()
    await_idle(server)


def test_no_text_is_lost(page: Page) -> None:
    start_story(page)
    page.reload()
    expect(page.locator(".content")).not_to_be_empty()
    expect(page.locator(".ending")).to_contain_text("Cut short")
    for end in ("stop", "fail", "reload"):
        with held_request(page) as routes:
            send(page, "Sent")
            route = arrival(page, routes)
            expect(page.get_by_role("status")).to_contain_text("Reading the prompt")
            box(page).fill("Typed since")
            if end == "stop":
                button(page, "Stop").click()
            elif end == "fail":
                route.fulfill(status=500)
            else:
                page.reload()
            expect(box(page)).to_have_value("Sent\n\nTyped since")
            expect(page.locator("article")).to_have_count(2)


def test_full_queue(page: Page, server: Server) -> None:
    button(page, "New chat").click()
    request = json.dumps({"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True})
    await_idle(server)
    with closing(http.client.HTTPConnection(HOST, server.port)) as other:
        other.request("POST", "/v1/completions", request, {"Authorization": f"Bearer {KEY}"})
        assert other.getresponse().status == 200
        send(page, "What is the capital of Italy?")
        expect(page.get_by_role("status")).to_contain_text("busy")
    expect(page.locator(".content")).to_contain_text("Rome")
    await_end(page)


def test_full_context(page: Page) -> None:
    button(page, "New chat").click()
    send(page, "word " * 1100)
    expect(page.get_by_role("alert")).to_contain_text("This message is too long")
    expect(box(page)).to_have_value("word " * 1100)
    with held_request(page) as routes:
        send(page, "Count.")
        reply(page, arrival(page, routes), {"content": "word " * 1100}, "length")
    expect(page.locator(".ending")).to_have_text("Cut short: the context is full.")
    send(page, "What is the capital of Spain?")
    button(page, "Leave out the oldest messages").click()
    expect(page.locator(".content").last).to_contain_text("Madrid")
    expect(page.locator(".left-out")).to_have_count(2)
    await_end(page)


def test_markdown_and_reasoning(page: Page) -> None:
    button(page, "New chat").click()
    page.get_by_text("Settings").click()
    page.locator("#reasoning").select_option("on")
    page.get_by_text("Settings").click()
    with held_request(page) as routes:
        send(page, MARKUP)
        sent = reply(
            page, arrival(page, routes), {"reasoning_content": MARKUP, "content": MARKDOWN}
        )
    assert sent["chat_template_kwargs"] == {"enable_thinking": True}
    expect(page.locator(".reasoning")).to_be_hidden()
    page.locator(".thoughts summary").click()
    expect(page.locator(".reasoning")).to_be_visible()
    for part in (".user", ".reasoning", ".content", ".figures"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    expect(page.locator("main :is(img, b, [href^=javascript])")).to_have_count(0)
    expect(page.locator(".content :is(h2, li strong, td)")).to_have_text(
        ["Two ways", "Rust", "Q4_K", "4.5"]
    )
    expect(page.locator(".content a[href]")).to_have_text(["the manual", "that"])
    for name, text in (("Copy the code", CODE), ("Copy the answer", MARKDOWN)):
        button(page, name).click()
        assert page.evaluate("navigator.clipboard.readText()") == text


def test_phone(page: Page) -> None:
    page.set_viewport_size({"width": 360, "height": 720})
    for part in ("html", "main"):
        assert page.locator(part).evaluate("it => it.scrollWidth <= it.clientWidth"), part
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)


def test_server_stops(page: Page, server: Server) -> None:
    start_story(page)
    server.process.kill()
    expect(page.locator(".ending")).to_contain_text("Cut short")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_other_models(page: Page) -> None:
    button(page, "Try again").click()
    expect(page.get_by_role("alert")).to_contain_text("no longer has smol")
    expect(page.locator("#model option")).to_have_text(["smolvlm", "llama"])
    expect(box(page)).to_have_value(STORY)


def test_pictures(page: Page) -> None:
    button(page, "New chat").click()
    with page.expect_file_chooser() as chooser:
        button(page, "Add a picture").click()
    chooser.value.set_files([FIXTURES / "vision/wide.png", FIXTURES / "vision/tall.png"])
    expect(page.locator("#attached img")).to_have_count(2)
    button(page, "Remove this picture").last.click()
    page.reload()
    page.locator("#model").select_option("llama")
    send(page, "Why")
    expect(page.get_by_role("alert")).to_contain_text("llama cannot see pictures")
    page.locator("#model").select_option("smolvlm")
    with page.expect_response(f"**{CHAT}") as answered:
        send(page, "Why")
    picture, text = (answered.value.request.post_data_json or {})["messages"][-1]["content"]
    assert picture["image_url"]["url"].startswith("data:image/png") and text["text"] == "Why"
    expect(page.locator(".figures")).to_contain_text("smolvlm")
    page.keyboard.press("Escape")
    expect(page.locator(".user img")).to_have_attribute("src", picture["image_url"]["url"])


def test_streamed_reasoning(page: Page) -> None:
    """The template opens the reasoning, and the tiny model never closes it."""
    button(page, "New chat").click()
    page.reload()
    expect(page.locator("#model")).to_have_value("llama")
    send(page, "Why")
    expect(page.locator(".reasoning")).to_be_visible()
    await_end(page)
    expect(page.locator(".content")).to_be_empty()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", default="target/release/quantmill")
    parser.add_argument("--screenshots", type=Path)
    args = parser.parse_args()
    flags = ["--device", "cpu", "--api-key", KEY]
    first = [REAL_MODEL, str(FIXTURES / "encoders/bert"), "--name", "smol", "--ctx", "1024"]
    first += ["--parallel", "1", "--queue", "0"]
    second = [str(FIXTURES / "vision/smolvlm"), TINY_MODEL]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(
            viewport={"width": 900, "height": 860}, permissions=["clipboard-read"]
        )
        urls: list[str] = []
        faults: list[Exception] = []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda fault: faults.append(fault))

        def run(test: Callable[..., None], *more: Server) -> None:
            try:
                test(page, *more)
            finally:
                if args.screenshots:
                    page.screenshot(path=args.screenshots / f"{test.__name__}.png")
            assert not faults, faults
            print(test.__name__, "passed", flush=True)

        with serving(args.binary, *first, *flags) as server:
            page.goto(server.url)
            run(test_key)
            run(test_double_click_gives_one_answer)
            run(test_reload_and_undo)
            run(test_stop_by_keyboard, server)
            run(test_no_text_is_lost)
            run(test_full_queue, server)
            run(test_full_context)
            run(test_markdown_and_reasoning)
            run(test_phone)
            run(test_server_stops, server)
        with serving(args.binary, *second, *flags, port=server.port):
            run(test_other_models)
            run(test_pictures)
        with tempfile.TemporaryDirectory() as folder:
            template = Path(folder) / "reasoning.jinja"
            template.write_text(REASONING_TEMPLATE)
            third = [TINY_MODEL, "--template", str(template)]
            with serving(args.binary, *third, *flags, port=server.port):
                run(test_streamed_reasoning)
        assert all(url.startswith((server.url, "data:")) for url in urls), urls


if __name__ == "__main__":
    main()
