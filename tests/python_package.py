#!/usr/bin/env python3
"""The wheel, installed in a new virtual environment outside the checkout, against its own server.

It starts itself again in that environment, where it can import the package.
"""

import argparse
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness.report import Check, CheckError, require, run_checks
from harness.server import ROOT, Json, serve

if "--installed" in sys.argv:
    from hadal import LLM, SamplingParams, StructuredOutputsParams, UnsupportedError

TOY = ROOT / "examples/toy-v4"
PROGRAM = Path(sys.prefix) / "bin/hadal"
COMMON: Json = {"device": "cpu", "threads": 1, "log_level": "warning"}
PROMPTS = ["The capital of", "Python's lists are " * 9, "深海"]
VLLM_OPTIONS: Json = {
    "speculative_config": {"method": "dspark", "num_speculative_tokens": 3},
    "max_num_batched_tokens": 12,
    "max_model_len": 512,
    "enforce_eager": True,
    "trust_remote_code": True,
    "tensor_parallel_size": 1,
    "enable_expert_parallel": False,
    "quantization": None,
    "dtype": "auto",
}
SAME_FLAGS = "--speculative-num-steps 3 --chunked-prefill-size 12 --context-length 512"


def ask_capital(country: str) -> list[Json]:
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def require_raises(kind: type[BaseException], text: str, action: Callable[[], object]) -> None:
    try:
        action()
    except kind as error:
        require(text in str(error), f"expected {text!r} in {error!r}")
    else:
        raise CheckError(f"expected {kind.__name__} about {text!r}")


def gives_the_servers_tokens(model: Path) -> str:
    flags = ["--device", "cpu", "--threads", "1", *SAME_FLAGS.split()]
    settings: list[Json] = [{"temperature": 0}, {"temperature": 1.5, "top_k": 30, "seed": 7}]
    count = 0
    with serve(PROGRAM, model, flags) as server, LLM(model, **COMMON, **VLLM_OPTIONS) as llm:
        ask = functools.partial(server.generate, return_token_ids=True, max_tokens=24)
        for fields in settings:
            params = SamplingParams(max_tokens=24, logprobs=2, prompt_logprobs=0, **fields)
            for prompt in PROMPTS:
                (result,) = llm.generate(prompt, params, use_tqdm=False)
                ours, theirs = (
                    result.outputs[0],
                    ask("/v1/completions", prompt=prompt, logprobs=2, **fields),
                )
                require(ours.token_ids == theirs["token_ids"], f"{ours} against {theirs}")
                require(ours.text == theirs["text"] and result.prompt == prompt, f"{result}")
                # Both are the same float32 sums, but for the order in which steps cut them.
                total = sum(theirs["logprobs"]["token_logprobs"])
                require(
                    abs((ours.cumulative_logprob or 0) - total) < 0.01, f"{ours} against {total}"
                )
                tokens = result.prompt_token_ids
                rows = zip(tokens, result.prompt_logprobs or [], strict=True)
                scores = [row[token].logprob for token, row in rows if row]
                pairs = zip(scores, server.score(tokens), strict=True)
                require(
                    all(abs(a - b) < 0.01 for a, b in pairs), f"the prompt's scores are {scores}"
                )
                count += len(ours.token_ids)
            params = SamplingParams(max_tokens=24, **fields)
            ours = llm.chat(ask_capital("Peru"), params, use_tqdm=False)[0].outputs[0]
            theirs = ask("/v1/chat/completions", messages=ask_capital("Peru"), **fields)
            require(ours.token_ids == theirs["token_ids"], f"{ours} against {theirs}")
            count += len(ours.token_ids)
    return f"{count} tokens, greedy and seeded"


def follows_vllms_interface() -> str:
    llm = LLM(TOY, max_model_len=128, max_num_seqs=2, max_queued_requests=3, **COMMON)
    generate = functools.partial(llm.generate, use_tqdm=False)
    chat = functools.partial(llm.chat, use_tqdm=False)
    greedy = SamplingParams(temperature=0, max_tokens=None)

    results = chat([ask_capital("Peru"), ask_capital("Japan")] * 5, greedy)
    texts = [result.outputs[0].text for result in results]
    require(
        texts == ["The capital of Peru is Lima.", "The capital of Japan is Tokyo."] * 5, f"{texts}"
    )
    require(len({result.request_id for result in results}) == 10, "request ids repeat")
    peru = results[0].outputs[0]
    require(peru.reasoning and peru.finish_reason == "stop" and peru.logprobs is None, f"{peru}")

    tokenizer = llm.get_tokenizer()
    tokens = tokenizer.apply_chat_template(ask_capital("Peru"))
    text = tokenizer.apply_chat_template(ask_capital("Peru"), tokenize=False)
    require((tokens, text) == (results[0].prompt_token_ids, results[0].prompt), f"{text!r}")
    forms: list[Any] = [text, {"prompt": text}, tokens, {"prompt_token_ids": tokens}]
    for result in [*generate(forms, greedy), *generate(tokens, greedy)]:
        require(result.outputs[0].token_ids == peru.token_ids, f"{result}")
    require(generate([]) == [], "nothing gave something")

    each = [
        SamplingParams(temperature=0, stop=" is"),
        SamplingParams(structured_outputs=StructuredOutputsParams(choice=["deep"])),
        SamplingParams(logit_bias={70: 100}, stop_token_ids=[70]),
        SamplingParams(n=6, max_tokens=1000, ignore_eos=True),
    ]
    results = chat([ask_capital("Peru")] * 4, each, chat_template_kwargs={"thinking": False})
    stopped, chosen, biased = (result.outputs[0] for result in results[:3])
    require((stopped.text, stopped.stop_reason) == ("The capital of Peru", " is"), f"{stopped}")
    require(chosen.text == "deep" and biased.stop_reason == 70, f"{chosen}, {biased}")
    room = 128 - len(results[3].prompt_token_ids)
    ends = [(one.index, len(one.token_ids), one.finish_reason) for one in results[3].outputs]
    require(ends == [(i, room, "length") for i in range(6)], f"{ends}")

    with ThreadPoolExecutor(3) as pool:
        batches = list(pool.map(lambda _: generate([text] * 8, greedy), range(3)))
    require(
        {tuple(r.outputs[0].token_ids) for b in batches for r in b} == {tuple(peru.token_ids)},
        "threads got other tokens",
    )
    llm.close()
    require_raises(RuntimeError, "closed", lambda: generate("Hello"))
    return "prompts in every form, chats, parameters for each, and threads"


def honours_its_options() -> str:
    def draw(**options: Any) -> tuple[list[list[int]], int]:
        with LLM(TOY, **COMMON, **options) as llm:
            hot = SamplingParams(temperature=20, max_tokens=6, ignore_eos=True)
            results = [llm.generate("word " * 200, hot, use_tqdm=False)[0] for _ in range(2)]
        return [result.outputs[0].token_ids for result in results], results[1].num_cached_tokens

    (first, second), cached = draw(seed=0, enforce_eager=False)
    require(first != second and cached > 0, f"{first}, {second}, {cached} cached")
    require(draw(seed=0)[0] == [first, second] != draw(seed=1)[0], "the seed does not decide")
    require(draw(enable_prefix_caching=False)[1] == 0, "the cache stayed on")
    with ThreadPoolExecutor(1) as pool:  # Its ranks must outlive the thread that made it.
        llm = pool.submit(lambda: LLM(TOY, tensor_parallel_size=2, **COMMON)).result()
    with llm:
        greedy = SamplingParams(temperature=0, max_tokens=60)
        text = llm.chat(ask_capital("Peru"), greedy, use_tqdm=False)[0].outputs[0].text
    require(text == "The capital of Peru is Lima.", f"two ranks said {text!r}")
    return "a seed, a switch turned off, and two ranks"


def names_what_is_wrong() -> str:
    require_raises(ValueError, "max-modle-len", lambda: LLM(TOY, max_modle_len=9))
    require_raises(ValueError, "enforce-eagre", lambda: LLM(TOY, enforce_eagre=False))
    require_raises(UnsupportedError, "lora", lambda: LLM(TOY, enable_lora=True))
    require_raises(FileNotFoundError, "config.json", lambda: LLM(ROOT / "examples", **COMMON))
    with LLM(TOY, max_model_len=128, enable_lora=False, **COMMON) as llm:
        generate: Any = functools.partial(llm.generate, use_tqdm=False)
        cases: list[tuple[type[Exception], str, Any, Any]] = [
            (ValueError, "prompt 1: This model's maximum context", ["a", "word " * 200], None),
            (ValueError, "prompt 0: top_p", "a", SamplingParams(top_p=2)),
            (ValueError, "prompt 0: the prompt holds the token id", [10**6], None),
            (ValueError, "prompt 0: ", "a", SamplingParams(structured_outputs={"regex": "("})),
            (ValueError, "prompt 1: ", ["a", None], None),
            (TypeError, "bytes", b"a", None),
            (ValueError, "2 prompts", ["a", "b"], [SamplingParams()]),
            (UnsupportedError, "multi_modal", {"prompt": "a", "multi_modal_data": {"x": 1}}, None),
        ]
        for kind, text, prompts, params in cases:
            require_raises(kind, text, functools.partial(generate, prompts, params))
        require(generate("half a pair \ud83d")[0].outputs[0].token_ids, "it no longer generates")
    return f"{len(cases) + 4} mistakes"


def can_be_interrupted() -> str:
    endless = SamplingParams(max_tokens=None, ignore_eos=True)
    llm = LLM(TOY, max_num_seqs=2, **COMMON)

    def interrupt() -> None:
        for _ in range(50):  # Each turn needs the GIL.
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    threading.Thread(target=interrupt).start()
    require_raises(
        KeyboardInterrupt, "", lambda: llm.generate(["a"] * 5000, endless, use_tqdm=False)
    )
    # Had the rest not been cancelled, this would wait behind hours of work.
    greedy = SamplingParams(temperature=0, max_tokens=60)
    text = llm.chat(ask_capital("Peru"), greedy, use_tqdm=False)[0].outputs[0].text
    require(text == "The capital of Peru is Lima.", f"afterwards it said {text!r}")

    script = f"""import hadal, threading, time
llm = hadal.LLM({str(TOY)!r}, **{COMMON})
params = hadal.SamplingParams(max_tokens=None, ignore_eos=True)
threading.Thread(target=llm.generate, args=(["a"] * 99, params), daemon=True).start()
time.sleep(0.3)"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    require(
        result.returncode == 0, f"leaving in mid-batch gave {result.returncode}: {result.stderr}"
    )
    return "and goes on afterwards, or exits in mid-batch"


def calls_tools(minis: Path) -> str:
    case = json.loads((minis / "expected/v4-dspark.json").read_text())["chats"]["tool-call"]
    with LLM(minis / "v4-dspark", **COMMON) as llm:
        (result,) = llm.chat(
            case["request"]["messages"],
            SamplingParams(temperature=0, max_tokens=300),
            use_tqdm=False,
            tools=case["request"]["tools"],
            chat_template_kwargs={"thinking": False},
        )
    cities = [json.loads(call.arguments)["city"] for call in result.outputs[0].tool_calls]
    require(result.prompt == case["prompt"] and cities == ["Paris", "Madrid"], f"{result}")
    return "from the expected prompt"


def is_typed_and_native() -> str:
    package = Path(sys.modules["hadal"].__file__ or "").parent
    require(package.is_relative_to(sys.prefix), f"the package is in {package}")
    require((package / "py.typed").exists() and (package / "_native.pyi").exists(), "no types")
    require(PROGRAM.read_bytes().startswith(b"\x7fELF"), "the command is a script")
    version = subprocess.check_output([PROGRAM, "--version"], text=True, env={}).strip()
    require(version == f"hadal {sys.modules['hadal'].__version__}", version)
    return version


def list_checks(minis: Path) -> Iterator[Check]:
    yield "the toy gives the server's tokens", functools.partial(gives_the_servers_tokens, TOY)
    if minis.is_dir():
        yield "a miniature does", functools.partial(gives_the_servers_tokens, minis / "v4-dspark")
        yield "calls tools", functools.partial(calls_tools, minis)
    else:
        print(f"skip  the miniature: there is no {minis}")
    for check in (
        is_typed_and_native,
        follows_vllms_interface,
        honours_its_options,
        names_what_is_wrong,
        can_be_interrupted,
    ):
        yield check.__name__.replace("_", " "), check


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, default=ROOT / "build/wheel")
    parser.add_argument("--minis", type=Path, default=ROOT.parent / "shared/minis")
    parser.add_argument("--installed", action="store_true", help="check this Python's package")
    args = parser.parse_args()
    if args.installed:
        return run_checks(list_checks(args.minis))
    with tempfile.TemporaryDirectory() as folder:
        python = f"{folder}/bin/python"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
        subprocess.run([*install, "--no-index", *args.wheels.glob("*.whl")], check=True)
        command = [
            python,
            os.path.abspath(__file__),
            "--installed",
            "--minis",
            args.minis.resolve(),
        ]
        return subprocess.run(command, cwd=folder, timeout=600).returncode


if __name__ == "__main__":
    sys.exit(main())
