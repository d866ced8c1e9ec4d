"""Tests the chat page of `quantmill serve` in the Chromium on PATH, on a real model.

python tools/server_page.py --binary target/debug/quantmill [--screenshot page.png]
"""

import argparse
import json
import re
import shutil
import time

from playwright.sync_api import Page, Request, expect, sync_playwright
from serving import CHAT, Server, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b>'


def send(page: Page, text: str) -> None:
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_key(page: Page) -> None:
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("key")
    page.keyboard.press("Tab")
    expect(page.get_by_label("Model")).to_have_value("smol")


def test_answer(page: Page) -> None:
    page.get_by_label("System prompt").fill("You answer briefly.")
    page.get_by_label("Temperature").fill("0")
    with page.expect_request(f"**{CHAT}") as sent:
        send(page, "What is the capital of France?")
    body = json.loads(sent.value.post_data or "")
    assert body["model"] == "smol" and body["messages"][0]["content"] == "You answer briefly."
    expect(page.locator(".content")).to_contain_text("Paris")
    expect(page.locator(".figures")).to_contain_text(re.compile(r"\d+ tokens · [\d.]+ tok/s"))
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_stop(page: Page, server: Server) -> None:
    send(page, "Write a long story about a lighthouse, in ten chapters.")
    expect(page.locator(".content").last).to_contain_text(re.compile(r"(\S+\s+){40}"))
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".figures").last).to_contain_text("stopped")
    time.sleep(2)
    assert server.metrics()["vllm:num_requests_running"] == 0


def test_markup(page: Page) -> None:
    """No model can be relied on to write this, so the test stands in for the server."""
    delta = {"reasoning_content": MARKUP, "content": MARKUP}
    chunk = json.dumps({"model": MARKUP, "choices": [{"delta": delta}]})
    stream = f"data: {chunk}\n\ndata: [DONE]\n\n"
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=stream), times=1)
    send(page, MARKUP)
    for part in (".user", ".reasoning", ".content", ".figures"):
        expect(page.locator(part).last).to_contain_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)


def test_refusal(page: Page) -> None:
    page.get_by_role("button", name="New chat").click()
    send(page, "word " * 1100)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length is 1024")
    expect(page.get_by_label("Message")).to_have_value("word " * 1100)
    expect(page.locator("article")).to_have_count(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", required=True)
    parser.add_argument("--screenshot")
    args = parser.parse_args()
    flags = ["--device", "cpu", "--ctx", "1024", "--name", "smol", "--api-key", "key"]
    expect.set_options(timeout=120_000)
    with serving(args.binary, MODEL, *flags) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 900, "height": 860})
        requests: list[Request] = []
        faults: list[Exception] = []
        page.on("request", lambda request: requests.append(request))
        page.on("pageerror", lambda fault: faults.append(fault))
        page.goto(server.url)
        test_key(page)
        test_answer(page)
        test_stop(page, server)
        test_markup(page)
        if args.screenshot:
            page.screenshot(path=args.screenshot)
        test_refusal(page)
        assert not faults and all(it.url.startswith(server.url) for it in requests), faults
        print("the chat page passed")


if __name__ == "__main__":
    main()
