"""The first inputs and the dictionary of each fuzz target, made from this repository's own files.

The head of each src/fuzz/*_fuzz.cc says what the parts of its input are.
"""

import ast
import itertools
import json
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from harness import gguf
from harness.server import ROOT, Json

TOY = ROOT / "examples/toy-v4"
LITERAL = re.compile(r"""R"(\w*)\((.*?)\)\1"|'(?:[^'\\]|\\.)'|("(?:[^"\\\n]|\\.)*")""", re.DOTALL)
MAX_WORD_BYTES = 64  # libFuzzer's limit.

TEXT = "It's 2026:  Grüße, 世界! 🙂\r\n\n\tx += 1; <think><｜end▁of▁sentence｜>"  # noqa: RUF001
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": ["string", "null"]}, "b": {"type": "integer"}},
    "required": ["a"],
}


def marked(text: str) -> str:
    """Spells control tokens: | becomes the wide bar and ~ the gap."""
    return text.replace("|", "\uff5c").replace("~", "\u2581")


def dsml(block: str) -> str:
    parameters = "".join(
        f'<|DSML|parameter name="{name}" string="{is_string}">{value}</|DSML|parameter>\n'
        for name, is_string, value in [("a", "true", 'x "y"\n'), ("b", "false", '[1, {"c": 2.5}]')]
    )
    calls = f'<|DSML|invoke name="f">\n{parameters}</|DSML|invoke>\n' * 2
    return marked(f"\n\n<|DSML|{block}>\n{calls}</|DSML|{block}>")


def json_calls(call: str) -> str:
    calls = f"<|tool~call~begin|>{call}<|tool~call~end|>" * 2
    return marked(f"<|tool~calls~begin|>{calls}<|tool~calls~end|>")


# In the order of CallSyntax.
CALLS = [
    "",
    json_calls('function<|tool~sep|>f\n```json\n{"a": "x"}\n```'),
    json_calls('f<|tool~sep|>{"a": "x"}'),
    dsml("function_calls"),
    dsml("tool_calls"),
]


def join(*parts: bytes | str | Json) -> bytes:
    texts = (json.dumps(p, ensure_ascii=False) if isinstance(p, dict) else p for p in parts)
    # Half a surrogate pair becomes its JSON escape.
    return b"\f".join(
        t.encode(errors="backslashreplace") if isinstance(t, str) else t for t in texts
    )


def literals(*patterns: str) -> Iterator[str]:
    """The string literals of some C++ files."""
    for path in sorted(path for pattern in patterns for path in ROOT.glob(f"src/{pattern}")):
        for _, raw, quoted in LITERAL.findall(re.sub(r"(?m)^#include.*", "", path.read_text())):
            yield ast.literal_eval(quoted) if quoted else raw


def objects(*patterns: str) -> Iterator[Json]:
    """The literals that are JSON objects."""
    for text in literals(*patterns):
        try:
            value = json.loads(text)
        except ValueError:
            continue
        if isinstance(value, dict):
            yield value


def toy(name: str) -> Any:
    return json.loads((TOY / name).read_text())


def checkpoint_seeds() -> Iterator[bytes]:
    def tensor(dtype: str, shape: list[int], begin: int, end: int) -> Json:
        return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}

    index = {"weight_map": {"m.weight": "a.safetensors", "ids": "b.safetensors"}}
    small = json.dumps({"__metadata__": {}, "ids": tensor("I64", [2], 0, 16)}).encode()
    whole = struct.pack("<Q", len(small)) + small + bytes(16)
    for values, scales in [
        (tensor("BF16", [2, 32], 0, 128), None),
        (tensor("F8_E4M3", [2, 130], 0, 260), tensor("F32", [1, 2], 260, 268)),
        (tensor("F8_E4M3", [2, 32], 0, 64), tensor("F16", [2], 64, 68)),
        (tensor("I8", [2, 32], 0, 64), tensor("F8_E8M0", [2, 2], 64, 68)),
    ]:
        header = {"m.weight": values} | ({"m.scale": scales} if scales else {})
        yield join(index, header, whole)
        yield join("", header)


def gguf_seeds() -> Iterator[bytes]:
    def header(keys: Json, tensors: gguf.Tensors) -> bytes:
        return gguf.gguf_parts(keys, tensors)[0]

    tokens = [marked("<|begin~of~sentence|>"), marked("<|User|>"), marked("<|deepseek_image|>")]
    words = gguf.vocabulary([*tokens, "a", "b", "ab", "1", "2"], ["a b"])
    engram: Json = {"ple.layers": [0], "ple.ngram_size": 2, "ple.heads_per_ngram": 1}
    engram |= {"ple.head_vocab_sizes": [5], "embedding_length_per_layer_input": 32}
    engram |= {"engram.pad_token_id": 2, "engram.token_map": [0, 1] * 4}
    keys, tensors = gguf.deepseek("deepseek4", words, {})
    mtp = {name.replace("blk", "mtp"): tensor for name, tensor in tensors.items() if "blk" in name}
    mtp |= {name: tensor for name, tensor in tensors.items() if "output_hc" in name}
    mtp |= {f"mtp.0.{name}.weight": ([32], gguf.F32) for name in ("enorm", "hnorm", "norm")}
    mtp |= {f"mtp.0.{name}_proj.weight": ([32, 32], gguf.Q8_0) for name in "eh"}
    dspark: Json = {"block_count": 1, "block_size": 2, "target_layers": [1], "embedding_length": 32}
    dspark = gguf.under("dflash", dspark | {"hyper_connection.count": 4})
    dspark |= {"tokenizer.ggml.mask_token_id": 2}
    tower = {"clip.projector_type": "deepseek41v", "clip.vision.projection_dim": 32}
    v41 = header(*gguf.deepseek("deepseek41", words, engram))
    for seed in (
        header(*gguf.llama(words)),
        header(*gguf.deepseek("deepseek2", words, {})),
        header(keys, tensors) + header({"general.architecture": "mtp"}, mtp),
        header(keys, tensors) + header(dspark, {"markov_w1.weight": ([8, 32], gguf.Q8_0)}),
        v41,
        v41 + header(dspark, {}) + header(tower, {}),
    ):
        yield seed + b"\0"  # So that the files get their data.


def config_seeds() -> Iterator[bytes]:
    patches = list(objects("model/testing/tiny_config.cc", "model/config_test.cc"))
    base = patches[0] | {"first_k_dense_replace": 1} | toy("config.json")
    yield join(toy("config.json"), {"eos_token_id": [1, 2]}, {"quantization": {"quant_algo": ""}})
    yield from (join(base | patch) for patch in patches)
    common, dense, moe, v3 = patches[:4]
    for name in ("llama", "qwen2"):
        yield join(common | dense | {"model_type": name})
    for name in ("deepseek_v2", "deepseek_v3", "deepseek_v32"):
        yield join(common | moe | v3 | {"model_type": name})


def encoder_seeds() -> Iterator[bytes]:
    source = (
        '"""A {docstring}."""\n# A comment\n'
        "TOOLS_TEMPLATE: str = '''{{{dsml_token}}}\n{tool_schemas}'''\n"
        'TOOLS_SYSTEM_TEMPLATE = (r"\\d" + "\\x41\\u4e16\\101\\n"  # why\n "{tool_schemas}")\n'
        "REASONING_EFFORT_MAX = 'M' \\\n 'N'\n"
    )
    table = "REASONING_EFFORT_PROMPTS = {'low': '', 'high': ('a' 'b'),\n 'max': 'c',}\n"
    for name, text in itertools.product(("deepseek_v32", "deepseek_v4"), (source, source + table)):
        yield join({"model_type": name}, "", text)
    for template in ("<|im_start|>system\\nBe brief.<|im_end|>", marked("<|User|><|Assistant|>")):
        yield join("", {"chat_template": template})
        yield join("", {"chat_template": [{"name": "default", "template": template}]})


def tokenizer_seeds() -> Iterator[bytes]:
    file = toy("tokenizer.json")
    model = file["model"]
    merges = model["merges"][:12]
    joined = {"".join(merge).replace(" ", "") for merge in merges}
    vocab = {entry: i for entry, i in model["vocab"].items() if len(entry) == 1 or entry in joined}
    file |= {"model": model | {"vocab": vocab, "merges": merges}}
    file["added_tokens"] = file["added_tokens"][:4]
    yield join("", "", TEXT)
    yield join("", "", CALLS[-1])
    for patch in [{}, *objects("text/tokenizer_test.cc")]:
        if patch.keys() <= file.keys():
            yield join(file | patch, toy("tokenizer_config.json"), TEXT)


def output_seeds() -> Iterator[bytes]:
    tool = json.dumps({"parameters": SCHEMA})
    for start, (syntax, calls) in itertools.product(range(5), enumerate(CALLS)):
        yield join(f"{start}{syntax}00{tool}", "STOP", "", f"<think>Hm.\n</think>\nOh é.{calls}")
    for text in literals("text/output_parser_test.cc"):
        yield join(f"1400{tool}", "ab", "b\n", text.replace("@", marked("|DSML|")))


def request_seeds() -> Iterator[bytes]:
    user = [{"role": "user", "content": "Hello"}]
    # The least that each route accepts, in the order of request_fuzz.cc.
    least: list[Json] = [
        {"messages": user},
        {"prompt": "Hello"},
        {"input": "Hello"},
        {"messages": user},
        {"text": "Hello", "sampling_params": {}},
        {"messages": user},
        {"prompt": "Hello"},
        {"tokens": [5, 6]},
    ]
    # A chat format, in the order of ChatFormat, for each call syntax.
    replies = itertools.cycle(zip([0, 2, 4, 5, 6, 7], [*CALLS, ""], strict=True))
    for body in objects("server/**/*_test.cc"):
        for route, fields in enumerate(least):
            chat_format, calls = next(replies)
            request = fields | {"stream": route % 2 == 0} | body
            yield join(f"{route}{chat_format}", request, f"Hm.</think>Yes.{calls}")


@dataclass(frozen=True)
class Target:
    seeds: Callable[[], Iterator[bytes]]
    sources: list[str]  # Their literals are the dictionary.

    def dictionary(self) -> str:
        words = sorted({text.encode() for text in literals(*self.sources)})
        return "".join(
            f'"{escape(word)}"\n'
            for word in words
            if 0 < len(word) <= MAX_WORD_BYTES and word.count(b" ") < 2  # Not the messages.
        )


def escape(word: bytes) -> str:
    return "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\x{b:02x}" for b in word)


TARGETS = {
    "checkpoint": Target(checkpoint_seeds, ["checkpoint/s*.cc", "checkpoint/checkpoint.cc"]),
    "config": Target(config_seeds, ["model/config.cc", "model/config/*.cc"]),
    "gguf": Target(gguf_seeds, ["checkpoint/gguf/[cfmt]*.cc", "model/gguf/[et]*.cc"]),
    "encoder": Target(encoder_seeds, ["text/markers.h", "text/*format.cc", "text/fixed_texts.cc"]),
    "tokenizer": Target(tokenizer_seeds, ["text/markers.h", "text/bpe/*.cc"]),
    "request": Target(request_seeds, ["text/markers.h", "text/grammar/*", "server/routes/*.cc"]),
    "output": Target(output_seeds, ["text/markers.h", "text/reply/*.cc", "text/output_parser.cc"]),
}
