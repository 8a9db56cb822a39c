#!/usr/bin/env python3
"""The chat page in headless Chromium, with the toy. Screenshots go to build/screenshots."""

import argparse
import base64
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
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from harness.report import require, run_checks
from harness.server import ROOT, Json, Server, add_server_arguments, serve

MINIS = ROOT / "../shared/minis"
SCREENSHOTS = ROOT / "build/screenshots"
MARKUP = "<img src=x onerror=alert(1)></p><script>alert(2)</script> & 深海"
KEY = "clé"
MARKDOWN = r"""## Sorting

Use **sorted**, as in `sorted(a) < b && c`:

```python
def order(items):  # <b>Stable</b> &amp; quick
    return sorted(items, key="深海".index)
```

3. It takes \( n \log_2 n \) steps, and costs $5 or $6.
4. See [the manual](https://docs.example/sort).

| Items | Steps |
|---|--:|
| 8 | 24 |

\[
\frac{a_1}{b_1} < \sqrt{2}
\]
"""
HOSTILE = r"""<script>window.ran = 1</script>

<img src=x onerror="window.ran = 1"> <iframe src="/health"></iframe> <style>p{scale:9}</style>
<form id="composer"><input name="turns"></form> <svg onload="window.ran = 1"></svg>

[one](javascript:window.ran=1) [two](&#106;avascript:window.ran=1) [three](/flush_cache)
[four](data:text/html,x) <javascript:window.ran=1> ![five](https://images.example/secret.png)
[six](https://a.example '" onmouseover="window.ran=1') $\href{javascript:window.ran=1}{x}$

```"><img src=x onerror=window.ran=1>
</code></pre><img src=x onerror="window.ran = 1">
```

```constructor
x
```
"""
CAPITALS = {"Peru": "Lima", "Japan": "Tokyo", "France": "Paris"}
OTHER_HOST = "workstation.test"  # The browser finds it on loopback, but does not trust it.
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

    def have_it_say(self, text: str) -> None:
        self.fields = {"guided_choice": [text], "reasoning_effort": "none"}
        count = self.page.locator(".turn").count()
        self.ask("Hello")
        expect(self.page.locator(".turn")).to_have_count(count + 1)
        expect(self.last("#send")).to_be_visible()

    def ask_capital(self, country: str) -> None:
        self.fields = {}
        self.ask(f"What is the capital of {country}?")
        self.await_answer(f"The capital of {country} is {CAPITALS[country]}.")

    def press(self, name: str) -> None:
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def require_questions(self, *texts: str) -> None:
        expect(self.page.locator(".question")).to_have_text(list(texts))

    def require_copied(self, button: Any, text: str) -> None:
        button.click()
        expect(button).to_have_text("Copied")
        self.last("#prompt").fill("")
        self.page.keyboard.press("Control+V")
        expect(self.last("#prompt")).to_have_value(text)

    def screenshot(self, name: str) -> None:
        self.page.screenshot(path=SCREENSHOTS / f"{name}.png")


def converses(chat: Chat) -> str:
    chat.screenshot("empty")
    chat.ask_capital("Peru")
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
    chat.ask_capital("Japan")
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


def renders_markdown(chat: Chat) -> str:
    chat.page.set_viewport_size({"width": 1000, "height": 820})
    chat.have_it_say(MARKDOWN)
    chat.screenshot("markdown")
    code = MARKDOWN.split("```python\n")[1].split("\n```")[0]
    for selector, text in {
        "h2": "Sorting",
        "strong": "sorted",
        "p > code": "sorted(a) < b && c",
        "pre code": code,
        "pre .token-keyword": "return",
        "ol[start='3'] a[href='https://docs.example/sort']": "the manual",
        "td[align=right]": "24",
        "li msub mn": "2",
        "math[display=block] msqrt": "2",
    }.items():
        expect(chat.last(f".answer {selector}")).to_have_text(text)
    expect(chat.last(".answer ol")).to_contain_text("costs $5 or $6.")
    font = chat.last("pre code").evaluate("code => getComputedStyle(code).fontFamily")
    require("monospace" in font, f"code is in {font}")
    chat.require_copied(chat.last(".code button"), code)
    chat.require_copied(chat.last(".actions .copy"), MARKDOWN)
    return "with code, a table and formulas, and copies it"


def runs_no_markup(chat: Chat) -> str:
    chat.have_it_say(HOSTILE)
    chat.screenshot("hostile")
    for _ in ("as streamed", "as stored"):
        for line in (line for line in HOSTILE.splitlines() if line.startswith("<")):
            expect(chat.last(".answer")).to_contain_text(line)
        active = ".answer :is(script, img, iframe, style, form, input, svg, [onmouseover], [id])"
        expect(chat.page.locator(active)).to_have_count(0)
        links = chat.page.locator(".answer [href]").evaluate_all("all => all.map(a => a.hostname)")
        require(links == ["images.example", "a.example"], f"it links to {links}")
        require(chat.page.evaluate("window.ran") is None, "the reply's script ran")
        chat.page.reload()
    return "nor fetches an image, nor links to a script"


def shows_awkward_replies(chat: Chat) -> str:
    deep, lines = ">" * 20_000 + " x", "a **b**\n" * 1000
    turns = [
        {"question": "?", "answer": text, "reasoning": "", "stats": ""} for text in (deep, lines)
    ]
    stored = json.dumps({"id": "old", "updated": 0, "turns": turns})
    chat.page.evaluate("chat => localStorage.setItem('hadal.chat.old', chat)", stored)
    chat.page.evaluate("localStorage.setItem('hadal.chat.damaged', '{')")
    chat.press("Chats")
    chat.page.locator("dialog .open").click()
    expect(chat.page.locator(".answer").first).to_have_text(deep)
    expect(chat.page.locator(".answer strong")).to_have_count(1000)
    expect(chat.page.locator(".answer br")).to_have_count(999)
    return "one that nests too deeply, and a very long paragraph"


def edits_and_retries(chat: Chat) -> str:
    def edit(index: int, text: str) -> None:
        chat.page.get_by_role("button", name="Edit").nth(index).click()
        chat.page.keyboard.press("Control+A")
        chat.page.keyboard.insert_text(text)
        chat.page.keyboard.press("Enter")

    peru, japan = "What is the capital of Peru?", "What is the capital of Japan?"
    chat.ask_capital("Peru")
    chat.have_it_say("First try")
    chat.fields["guided_choice"] = ["Second try"]
    chat.press("Retry")
    chat.await_answer("Second try")
    require(chat.sent[-1] == chat.sent[-2], "a retry sent another conversation")

    chat.fields["guided_choice"] = ["Edited"]
    edit(1, "Hello again")
    chat.await_answer("Edited")
    chat.require_questions(peru, "Hello again")

    chat.fields = {"top_p": 7}
    edit(0, japan)
    expect(chat.page.get_by_role("alert")).to_contain_text("top_p")
    chat.require_questions(peru, "Hello again")
    chat.screenshot("editing")
    chat.fields = {}
    chat.press("Ask")
    chat.await_answer("The capital of Japan is Tokyo.")
    chat.require_questions(japan)
    chat.press("Chats")
    chat.page.get_by_role("button", name=peru).click()
    chat.require_questions(peru, "Hello again")
    return "and loses no later turn"


def survives_a_reload(chat: Chat) -> str:
    chat.choose_effort("low")
    chat.ask_capital("Peru")
    stats = chat.last(".stats").text_content()
    chat.last("#prompt").fill("Not sent yet")
    chat.page.reload()
    chat.await_answer("The capital of Peru is Lima.")
    expect(chat.last(".stats")).to_have_text(stats)
    expect(chat.last("#prompt")).to_have_value("Not sent yet")

    other_tab = chat.page.context.new_page()
    other_tab.goto(chat.page.url)
    chat.have_it_say("Hello!")
    expect(other_tab.locator(".answer").last).to_have_text("Hello!")
    other_tab.close()
    sent = chat.sent[-1]
    require(len(sent["messages"]) == 3 and sent["reasoning_effort"] == "low", f"it sent {sent}")

    chat.press("New chat")
    chat.fields = ENDLESS
    chat.ask("Count to ten.")
    expect(chat.last(".reasoning p")).not_to_be_empty()
    chat.page.reload()
    chat.require_questions("Count to ten.")
    expect(chat.last(".reasoning p")).not_to_be_empty()

    chat.press("Chats")
    chat.screenshot("chats")
    chat.page.on("dialog", lambda dialog: dialog.accept())
    chat.press("Delete")
    chat.page.reload()
    chat.press("Chats")
    expect(chat.page.locator("dialog .title")).to_have_text(["Count to ten."])
    return "with its settings, its draft and a reply that was cut short"


def works_from_another_machine(chat: Chat) -> str:
    chat.page.goto(f"http://{OTHER_HOST}:{chat.server.port}")
    require(not chat.page.evaluate("isSecureContext"), "the browser trusts this address")
    chat.ask_capital("France")
    chat.require_copied(chat.last(".actions .copy"), "The capital of France is Paris.")
    return "over plain HTTP, where browsers withhold the clipboard"


def keeps_a_refused_message(chat: Chat) -> str:
    text = "long " * 300
    chat.ask(text)
    expect(chat.page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(chat.last("#prompt")).to_have_value(text)
    chat.screenshot("refused")
    chat.ask_capital("Peru")
    expect(chat.last("#problem")).to_be_hidden()
    return "and shows the server's reason"


def asks_for_the_key(chat: Chat) -> str:
    expect(chat.last("#problem")).to_contain_text("needs an API key")
    chat.screenshot("key")
    for key, problem in (("wrong", "That API key is wrong."), (KEY, "")):
        chat.page.get_by_label("API key").fill(key)
        chat.page.keyboard.press("Enter")
        expect(chat.last("#problem")).to_have_text(problem)
    chat.page.reload()
    chat.ask_capital("Peru")
    return "and keeps the right one over a reload"


def works_under_a_root_path(chat: Chat) -> str:
    chat.page.goto(f"{chat.server.url}/llm")
    with chat.page.expect_request("**/llm/**/completions"):
        chat.ask_capital("Peru")
    return "its requests keep the prefix"


def shows_images(chat: Chat) -> str:
    case = json.loads((MINIS / "expected/v41-flash.json").read_text())["images"]["unscaled"]
    image, question = content = case["request"]["messages"][0]["content"]
    data = base64.b64decode(image["image_url"]["url"].partition(",")[2])
    file = {"name": "shape.png", "mimeType": "image/png", "buffer": data}
    large = file | {"buffer": data + bytes(400_000)}
    with chat.page.expect_file_chooser() as chooser:
        chat.press("Image")
    chooser.value.set_files([file, large])
    redrawn = chat.page.locator("#attached img").nth(1)
    expect(redrawn).to_have_attribute("src", re.compile("^data:image/jpeg"))
    redrawn.click()
    chat.fields = {"reasoning_effort": "none"}
    chat.ask(question["text"])
    chat.await_answer(case["content"])
    expect(chat.last("#attached")).to_be_hidden()
    chat.page.reload()
    expect(chat.last(".turn img")).to_be_visible()
    chat.screenshot("image")
    chat.press("Retry")
    chat.await_answer(case["content"])
    sent = [request["messages"][0]["content"] for request in chat.sent]
    require(sent == [content] * 2, "the page sent other content")
    return repr(case["content"])


SCENARIOS: list[tuple[Callable[[Chat], str], list[str]]] = [
    (converses, []),
    (stops, []),
    (keeps_text_as_text, ["--served-model-name", MARKUP]),
    (renders_markdown, []),
    (runs_no_markup, []),
    (shows_awkward_replies, []),
    (edits_and_retries, []),
    (survives_a_reload, []),
    (works_from_another_machine, []),
    (works_under_a_root_path, ["--root-path", "/llm"]),
    (keeps_a_refused_message, ["--context-length", "256"]),
    (asks_for_the_key, ["--api-key", KEY]),
    *([(shows_images, [])] if MINIS.exists() else []),
]


def run_scenario(
    args: argparse.Namespace, browser: Any, scenario: Callable[[Chat], str], flags: list[str]
) -> str:
    flags = ["--device", args.devices[0], *flags, *args.flags]
    model = MINIS / "v41-flash" if scenario is shows_images else ROOT / "examples/toy-v4"
    with (
        serve(args.binary, model, flags) as server,
        browser.new_context(viewport={"width": 1000, "height": 640}) as context,
    ):
        page = context.new_page()
        errors: list[Any] = []
        urls: list[str] = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        chat = Chat(page, server)
        page.route("**/chat/completions", chat.forward)
        page.goto(server.url)
        result = scenario(chat)
        require(not errors, f"the script failed: {errors}")
        require({urlsplit(url).port for url in urls} == {server.port}, f"the page fetched {urls}")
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
        browser = playwright.chromium.launch(
            executable_path=args.browser,
            args=["--no-proxy-server", f"--host-resolver-rules=MAP {OTHER_HOST} 127.0.0.1"],
        )
        return run_checks(
            (
                scenario.__name__.replace("_", " "),
                functools.partial(run_scenario, args, browser, scenario, flags),
            )
            for scenario, flags in SCENARIOS
        )


if __name__ == "__main__":
    sys.exit(main())
