"""Small GGUF models with random weights."""

import json
import math
import random
import struct
from collections.abc import Sequence
from typing import Any

from harness.server import ROOT, Json

F32, Q8_0 = 0, 8
ALIGNMENT = 32

Tensors = dict[str, tuple[Sequence[int], int]]  # Shapes, outermost first, and types.


def value(item: Any) -> tuple[int, bytes]:
    """Its type and its bytes."""
    if isinstance(item, str):
        return 8, struct.pack("<Q", len(item.encode())) + item.encode()
    if isinstance(item, list):
        items = [value(inner) for inner in item]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(b for _, b in items)
    number, code = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}[type(item)]
    return number, struct.pack(f"<{code}", item)


def random_tensor(shape: Sequence[int], kind: int, generator: random.Random) -> bytes:
    count = math.prod(shape)
    if kind == Q8_0:
        scale = struct.pack("<e", 0.01 / math.sqrt(shape[-1]))
        return b"".join(scale + generator.randbytes(32) for _ in range(count // 32))
    return struct.pack("<f", 1) * count


def gguf_parts(keys: Json, tensors: Tensors) -> tuple[bytes, bytes]:
    """The header, with its padding, and the data."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    for key, item in keys.items():
        number, encoded = value(item)
        header += value(key)[1] + struct.pack("<I", number) + encoded
    data = b""
    generator = random.Random(0)
    for name, (shape, kind) in tensors.items():
        entry = f"<I{len(shape)}QIQ"
        header += value(name)[1] + struct.pack(entry, len(shape), *shape[::-1], kind, len(data))
        data += random_tensor(shape, kind, generator)
        data += bytes(-len(data) % ALIGNMENT)
    return header + bytes(-len(header) % ALIGNMENT), data


def under(architecture: str, keys: Json) -> Json:
    named = {f"{architecture}.{key}": item for key, item in keys.items()}
    return {"general.architecture": architecture, **named}


def vocabulary(tokens: list[str], merges: list[str]) -> Json:
    keys = {"model": "gpt2", "pre": "deepseek-v3", "bos_token_id": 0, "eos_token_id": 1}
    keys |= {"tokens": tokens, "merges": merges}
    template = "{{ '<\uff5cUser\uff5c>' + text + '<\uff5cAssistant\uff5c>' }}"
    named = {f"tokenizer.ggml.{key}": item for key, item in keys.items()}
    return {**named, "tokenizer.chat_template": template}


def toy_vocabulary() -> Json:
    file = json.loads((ROOT / "examples/toy-v4/tokenizer.json").read_text())
    spellings = {number: spelling for spelling, number in file["model"]["vocab"].items()}
    spellings |= {token["id"]: token["content"] for token in file["added_tokens"]}
    merges = [m if isinstance(m, str) else " ".join(m) for m in file["model"]["merges"]]
    return vocabulary([spellings[number] for number in range(len(spellings))], merges)


def common_keys(width: int) -> Json:
    keys: Json = {"block_count": 1, "context_length": 256, "embedding_length": width}
    return keys | {"attention.head_count": 1, "attention.layer_norm_rms_epsilon": 1e-6}


def llama(words: Json, width: int = 32) -> tuple[Json, Tensors]:
    """One layer in Q8_0, with a tied head."""
    keys = under("llama", common_keys(width) | {"feed_forward_length": width}) | words
    tensors: Tensors = {"token_embd.weight": ([len(words["tokenizer.ggml.tokens"]), width], Q8_0)}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[f"{name}.weight"] = ([width], F32)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}.weight"] = ([width, width], Q8_0)
    return keys, tensors


def deepseek(architecture: str, words: Json, more: Json) -> tuple[Json, Tensors]:
    """One layer with two experts: MLA for deepseek2, and else a window."""
    d = 32
    keys = common_keys(d) | {"expert_count": 2, "expert_used_count": 1, "rope.dimension_count": 64}
    keys |= {"expert_feed_forward_length": d, "rope.scaling.factor": 4.0}
    keys |= {"rope.scaling.original_context_length": 64}
    table = [len(words["tokenizer.ggml.tokens"]), d]
    top: dict[str, list[int]] = {"token_embd": table, "output": table, "output_norm": [d]}
    layer = {"attn_norm": [d], "ffn_norm": [d], "attn_kv_a_norm": [512], "ffn_gate_inp": [2, d]}
    layer |= {"ffn_gate_up_exps": [2, 2 * d, d], "ffn_down_exps": [2, d, d]}
    if architecture == "deepseek2":
        keys |= {"feed_forward_length": d, "attention.kv_lora_rank": 512}
        keys |= {"attention.key_length_mla": 192, "attention.value_length_mla": 128}
        layer |= {"attn_q": [192, d], "attn_kv_a_mqa": [576, d], "attn_output": [d, 128]}
        layer |= {"attn_k_b": [1, 512, 128], "attn_v_b": [1, 128, 512]}
    else:
        sizes = {"key_length": 512, "sliding_window": 8, "q_lora_rank": d, "output_lora_rank": d}
        sizes |= {"output_group_count": 1, "indexer.head_count": 1, "indexer.top_k": 8}
        keys |= {f"attention.{name}": size for name, size in sizes.items()}
        keys |= {"attention.compress_ratios": [0], "swiglu_clamp_exp": [2.0]}
        layer |= {"attn_q_a": [d, d], "attn_q_a_norm": [d], "attn_q_b": [512, d], "attn_sinks": [1]}
        layer |= {"attn_kv": [512, d], "attn_output_a": [d, 512], "attn_output_b": [d, d]}
        layer |= {"exp_probs_b.bias": [2]}
        for name in ("hc_attn", "hc_ffn"):
            layer |= {f"{name}_fn": [24, 4 * d], f"{name}_base": [24], f"{name}_scale": [3]}
    if architecture == "deepseek4":
        top |= {"output_hc_fn": [4, 4 * d], "output_hc_base": [4], "output_hc_scale": [1]}
    if "ple.layers" in more:
        top |= {"per_layer_token_embd": [5, d]}
        layer |= {"engram_kv": [5 * d, d], "engram_gate": [4, d]}
    shapes = top | {f"blk.0.{name}": shape for name, shape in layer.items()}
    return under(architecture, keys | more) | words, {
        name + ("" if name.endswith(".bias") else ".weight"): (s, Q8_0 if len(s) > 1 else F32)
        for name, s in shapes.items()
    }
