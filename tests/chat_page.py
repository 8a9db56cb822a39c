#!/usr/bin/env python3
"""The chat page in headless Chromium, with the toy. Screenshots go to build/screenshots."""

import argparse
import functools
import json
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from playwright.sync_api import expect, sync_playwright

from harness.report import require, run_checks
from harness.server import ROOT, Json, Server, add_server_arguments, serve

SCREENSHOTS = ROOT / "build/screenshots"
MARKUP = "<img src=x onerror=alert(1)></p><script>alert(2)</script> &amp; **b** 深海"
KEY = "clé"
ENDLESS = {"ignore_eos": True, "max_tokens": 16000}


@dataclass
class Chat:
    page: Any
    server: Server
    fields: Json = field(default_factory=dict)  # Added to the page's requests, to steer the toy.
    sent: list[Json] = field(default_factory=list)

    def forward(self, route: Any) -> None:
        self.sent.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(self.sent[-1] | {"temperature": 0} | self.fields))

    def ask(self, text: str) -> None:
        self.page.get_by_label("Message", exact=True).fill(text)
        self.page.keyboard.press("Enter")

    def choose_effort(self, effort: str) -> None:
        self.page.get_by_text("Settings").click()
        self.page.get_by_label("Thinking").select_option(effort)

    def last(self, selector: str) -> Any:
        return self.page.locator(selector).last

    def await_answer(self, text: str) -> None:
        expect(self.last(".answer")).to_have_text(text)
        expect(self.last("#send")).to_be_visible()

    def screenshot(self, name: str) -> None:
        self.page.screenshot(path=SCREENSHOTS / f"{name}.png")


def converses(chat: Chat) -> str:
    chat.screenshot("empty")
    chat.ask("What is the capital of Peru?")
    chat.await_answer("The capital of Peru is Lima.")
    expect(chat.last(".reasoning p")).to_be_hidden()
    chat.last(".reasoning summary").click()
    expect(chat.last(".reasoning p")).to_be_visible()
    stats = str(chat.last(".stats").text_content())
    require(re.match(r"\d+ tokens · [\d.]+ tokens/s", stats), f"the figures are {stats!r}")

    chat.fields = {"max_tokens": 60}
    chat.ask("Count to ten.")
    expect(chat.last(".stats")).to_contain_text("tokens")
    expect(chat.last("#send")).to_be_visible()
    chat.screenshot("conversation")
    history = [message["content"] for message in chat.sent[-1]["messages"]]
    require(history[1:] == ["The capital of Peru is Lima.", "Count to ten."], f"sent {history}")

    chat.page.get_by_text("New chat").click()
    chat.ask("What is the capital of Japan?")
    chat.await_answer("The capital of Japan is Tokyo.")
    require(len(chat.sent[-1]["messages"]) == 1, "a new chat kept old messages")
    return stats


def stops(chat: Chat) -> str:
    chat.fields = ENDLESS
    chat.ask("Count to ten.")
    expect(chat.last(".stats")).to_contain_text(re.compile(r"^\d{3,} tokens"))
    os.kill(chat.server.pid, signal.SIGSTOP)  # A slow browser must not let the reply end first.
    try:
        chat.screenshot("streaming")
        chat.page.get_by_role("button", name="Stop").click()
    finally:
        os.kill(chat.server.pid, signal.SIGCONT)
    expect(chat.last(".stats")).to_contain_text("stopped")
    expect(chat.last(".reasoning p")).not_to_be_empty()
    deadline = time.monotonic() + 10
    while not re.search(rb'"abort"[^}]*} 1', chat.server.request("/metrics")):
        require(time.monotonic() < deadline, "the server did not cancel the request")
        time.sleep(0.05)
    return str(chat.last(".stats").text_content())


def keeps_text_as_text(chat: Chat) -> str:
    chat.page.set_viewport_size({"width": 380, "height": 700})
    chat.page.emulate_media(color_scheme="dark")
    chat.choose_effort("none")
    chat.fields = {"guided_choice": [MARKUP]}
    chat.ask(MARKUP + "w" * 80)
    chat.await_answer(MARKUP)
    chat.screenshot("phone")
    expect(chat.last("#model")).to_have_text(MARKUP)
    expect(chat.last(".reasoning")).to_be_hidden()
    expect(chat.page.locator("#turns p *, #model *")).to_have_count(0)
    overflow = chat.last("main").evaluate("main => main.scrollWidth - main.clientWidth")
    require(overflow == 0, f"the text is {overflow} pixels too wide")
    return "from the model, the user and the model's name"


def keeps_a_refused_message(chat: Chat) -> str:
    text = "long " * 300
    chat.ask(text)
    expect(chat.page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(chat.last("#prompt")).to_have_value(text)
    chat.screenshot("refused")
    chat.ask("What is the capital of Peru?")
    chat.await_answer("The capital of Peru is Lima.")
    expect(chat.last("#problem")).to_be_hidden()
    return "and shows the server's reason"


def asks_for_the_key(chat: Chat) -> str:
    expect(chat.last("#problem")).to_contain_text("needs an API key")
    chat.screenshot("key")
    for key, problem in (("wrong", "That API key is wrong."), (KEY, "")):
        chat.page.get_by_label("API key").fill(key)
        chat.page.keyboard.press("Enter")
        expect(chat.last("#problem")).to_have_text(problem)
    chat.ask("What is the capital of Peru?")
    chat.await_answer("The capital of Peru is Lima.")
    return "and answers with the right one"


SCENARIOS: list[tuple[Callable[[Chat], str], list[str]]] = [
    (converses, []),
    (stops, []),
    (keeps_text_as_text, ["--served-model-name", MARKUP]),
    (keeps_a_refused_message, ["--context-length", "256"]),
    (asks_for_the_key, ["--api-key", KEY]),
]


def run_scenario(
    args: argparse.Namespace, browser: Any, scenario: Callable[[Chat], str], flags: list[str]
) -> str:
    flags = ["--device", args.devices[0], *flags, *args.flags]
    with (
        serve(args.binary, ROOT / "examples/toy-v4", flags) as server,
        browser.new_page(viewport={"width": 1000, "height": 640}) as page,
    ):
        errors: list[Any] = []
        urls: list[str] = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        chat = Chat(page, server)
        page.route("**/chat/completions", chat.forward)
        page.goto(server.url)
        result = scenario(chat)
        require(not errors, f"the script failed: {errors}")
        require(all(url.startswith(server.url) for url in urls), f"the page fetched {urls}")
        return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["cpu"])
    parser.add_argument("--browser", default=shutil.which("chromium"), help="Chromium or Chrome")
    args = parser.parse_args()
    if not args.browser:
        parser.error("chromium is not installed; name another build of it with --browser")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=args.browser)
        return run_checks(
            (
                scenario.__name__.replace("_", " "),
                functools.partial(run_scenario, args, browser, scenario, flags),
            )
            for scenario, flags in SCENARIOS
        )


if __name__ == "__main__":
    sys.exit(main())
