#!/usr/bin/env python3
"""Claude Code and Codex, with the settings that docs/clients.md gives, run a tool loop, a change of
mode and a tool search. Every request must find the one before it in the prefix cache.

The model is a small V4 with random weights and V4's real tokenizer, so prompts and cache counts are
real, and replies follow a script. Each agent has a scratch home, and reaches only that server.
"""

import argparse
import functools
import gzip
import importlib.resources
import itertools
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.report import require, run_checks
from harness.server import ROOT, add_server_arguments, serve
from harness.steering import Call, Exchange, Steering, Step, steer

DOCUMENTED_URL = "http://127.0.0.1:30000"
PAGE_TOKENS = 128
MOST_LOST_TOKENS = 2 * PAGE_TOKENS
NOTE = "The trench is 10,935 m deep."


def make_model(folder: Path, tokenizer: Path) -> None:
    config = json.loads((ROOT / "examples/toy-v4/config.json").read_text())
    config |= {"vocab_size": 129280, "max_position_embeddings": 65536, "num_hidden_layers": 3}
    config |= {"compress_ratios": [0, 4, 128], "num_nextn_predict_layers": 0, "index_n_heads": 4}
    (folder / "config.json").write_text(json.dumps(config))
    packed = (tokenizer / "tokenizer.json.gz").read_bytes()
    (folder / "tokenizer.json").write_bytes(gzip.decompress(packed))
    shutil.copy(tokenizer / "tokenizer_config.json", folder)


@dataclass
class Desk:
    """An agent's home, with a project in it."""

    home: Path
    steering: Steering

    @property
    def project(self) -> Path:
        return self.home / "project"

    def write_documented(self, name: str) -> None:
        """Writes the block that follows the file's name in the manual."""
        manual = (ROOT / "docs/clients.md").read_text()
        block = re.search(rf"`~/{re.escape(name)}`.*?```\w+\n(.*?)```", manual, re.DOTALL)
        assert block, name
        (self.home / name).parent.mkdir(exist_ok=True)
        (self.home / name).write_text(block[1].replace(DOCUMENTED_URL, self.steering.url))

    def turn(self, command: Sequence[object], *steps: Step) -> list[Exchange]:
        """Runs the agent until it has printed the last step, which is an answer."""
        steering = self.steering
        steering.script.extend(steps)
        environment = {"HOME": str(self.home), "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}
        environment |= {"TMPDIR": str(self.home / "tmp")}
        environment |= {
            "HTTPS_PROXY": steering.url,
            "HTTP_PROXY": steering.url,
            "NO_PROXY": "127.0.0.1",
        }
        result = subprocess.run(
            list(map(str, command)),
            cwd=self.project,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        output = f"{steering.problems}\n{result.stdout}{result.stderr}"
        require(result.returncode == 0 and not steering.problems, f"it failed: {output}")
        require(
            not steering.script and str(steps[-1]) in result.stdout, f"it ended early: {output}"
        )
        return steering.exchanges[-len(steps) :]


def require_news(before: Exchange, after: Exchange, text: str) -> None:
    old, new = (json.dumps(exchange.body).count(text) for exchange in (before, after))
    require(new > old, f"the request after {before.step} does not bring {text!r}")


def require_found(before: Exchange, after: Exchange, marker: str) -> None:
    """A search's result is a definition of some hundred tokens, where a bare result has few."""
    require_news(before, after, marker)
    growth = after.prompt_tokens - before.prompt_tokens
    require(growth > 300, f"the tool that was found added only {growth} tokens to the prompt")


def claude_code(desk: Desk) -> None:
    desk.write_documented(".claude/settings.json")
    program = importlib.resources.files("claude_agent_sdk") / "_bundled/claude"
    note, copy = str(desk.project / "note.txt"), desk.project / "copy.txt"

    def turn(mode: str, *steps: Step) -> list[Exchange]:
        resume = ["--continue"] if desk.steering.exchanges else []
        return desk.turn([program, "-p", "Go on.", "--permission-mode", mode, *resume], *steps)

    loop = turn(
        "acceptEdits",
        Call("Read", {"file_path": note}),
        Call("Write", {"file_path": str(copy), "content": f"{NOTE}\n"}),
        Call("Bash", {"command": "wc -c copy.txt"}),
        "I copied the note.",
    )
    require_news(loop[0], loop[1], NOTE)
    require_news(loop[2], loop[3], f"{len(NOTE) + 1} copy.txt")
    planning = turn("plan", Call("Read", {"file_path": str(copy)}), "I have a plan.")
    require_news(loop[-1], planning[0], "Plan mode is active")
    search = turn(
        "acceptEdits",
        Call("ToolSearch", {"query": "select:NotebookEdit", "max_results": 1}),
        Call("Bash", {"command": "ls"}),
        "I found the tool.",
    )
    require_found(search[0], search[1], "tool_reference")


def codex(desk: Desk) -> None:
    desk.write_documented(".codex/config.toml")
    desk.write_documented(".codex/hadal-models.json")
    program = importlib.resources.files("codex_cli_bin") / "bin/codex"

    def turn(sandbox: str, *steps: Step) -> list[Exchange]:
        resume = ["resume", "--last"] if desk.steering.exchanges else []
        options = ["--strict-config", "--skip-git-repo-check", "--sandbox", sandbox]
        return desk.turn([program, "exec", *options, *resume, "Go on."], *steps)

    loop = turn(
        "read-only",
        Call("exec_command", {"cmd": "cat note.txt"}),
        Call("exec_command", {"cmd": "wc -c note.txt"}),
        "I read the note.",
    )
    require_news(loop[0], loop[1], NOTE)
    require_news(loop[1], loop[2], f"{len(NOTE) + 1} note.txt")
    writing = turn(
        "workspace-write", Call("exec_command", {"cmd": "cp note.txt copy.txt"}), "I copied it."
    )
    require_news(loop[-1], writing[0], "workspace-write")
    require((desk.project / "copy.txt").exists(), "the copy was not made")
    search = turn(
        "workspace-write",
        Call("tool_search", {"query": "spawn agent"}),
        Call("exec_command", {"cmd": "ls"}),
        "I found the tool.",
    )
    require_found(search[0], search[1], "tool_search_output")


def check(args: argparse.Namespace, agent: Callable[[Desk], None]) -> str:
    # Not in the checkout, whose files the agents would read. Codex refuses a home under /tmp.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        model, home = Path(folder) / "model", Path(folder) / "home"
        for path in (model, home / "project", home / "tmp"):
            path.mkdir(parents=True)
        (home / "project/note.txt").write_text(f"{NOTE}\n")
        make_model(model, args.tokenizer)
        # It keeps its folder's name, which is not the one that the agents ask for.
        flags = ["--load-format", "dummy", "--device", args.devices[0], *args.flags]
        with serve(args.binary, model, flags) as server, steer(server) as steering:
            try:
                agent(Desk(home, steering))
            finally:
                if args.record:
                    bodies = [exchange.body for exchange in steering.exchanges]
                    (args.record / f"{agent.__name__}.json").write_text(
                        json.dumps(bodies, indent=1)
                    )
    exchanges = steering.exchanges
    lost = [a.prompt_tokens - b.cached_tokens for a, b in itertools.pairwise(exchanges)]
    figures = (
        f"{len(exchanges)} requests of {exchanges[0].prompt_tokens} to "
        f"{exchanges[-1].prompt_tokens} tokens; of the prompt before, each read again {lost}"
    )
    require(max(lost) <= MOST_LOST_TOKENS, figures)
    return figures


def main() -> int:
    agents = {agent.__name__: agent for agent in (claude_code, codex)}
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["cpu"])
    parser.add_argument("--agents", nargs="+", choices=agents, default=list(agents))
    parser.add_argument(
        "--tokenizer",
        type=Path,
        default=ROOT.parent / "shared/data/chat/tokenizer/v4",
        help="a folder with V4's tokenizer.json.gz and tokenizer_config.json",
    )
    parser.add_argument("--record", type=Path, help="a folder for the agents' requests")
    args = parser.parse_args()
    return run_checks((name, functools.partial(check, args, agents[name])) for name in args.agents)


if __name__ == "__main__":
    sys.exit(main())
