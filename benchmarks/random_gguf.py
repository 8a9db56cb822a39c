#!/usr/bin/env python3
"""Writes a GGUF of random weights with the shapes of a V4 config, in the types of a popular build.

The weights are scaled like those of `--load-format dummy`: large embeddings and small branches, so
that random tokens spread over all experts. Needs the packages in benchmarks/requirements.txt.
"""

import argparse
import functools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from harness.report import CheckError, require
from harness.server import Json
from programs import positive, read_config

BRANCH_GAIN = 0.05
# The routed experts' gate and up, and their down. The other large matrices are Q8_0.
MIXES = {
    "ds4-q2": (Type.IQ2_XXS, Type.Q2_K),
    "ud-q2": (Type.IQ2_XS, Type.IQ3_XXS),
    "q4": (Type.Q4_K, Type.Q4_K),
    "mxfp4": (Type.MXFP4, Type.MXFP4),
}
# Where a block has its F16 scale, and whether a second one follows that scales its minimums.
SCALES = {Type.Q2_K: (80, True), Type.Q4_K: (0, True)}


@dataclass
class Weight:
    name: str
    shape: tuple[int, ...]
    type: Type = Type.F32
    deviation: float = 0
    mean: float = 0

    def byte_shape(self) -> tuple[int, ...]:
        return tuple(gguf.quant_shape_to_byte_shape(self.shape, self.type))


def linear(name: str, kind: Type, *shape: int, gain: float = 1) -> Weight:
    return Weight(f"{name}.weight", shape, kind, gain / math.sqrt(shape[-1]))


def constant(name: str, value: float, *shape: int) -> Weight:
    return Weight(f"{name}.weight", shape, mean=value)


def mixers(name: str, rows: int, scales: int, width: int) -> Iterator[Weight]:
    yield linear(f"{name}_fn", Type.F32, rows, width)
    yield constant(f"{name}_base", 0, rows)
    yield constant(f"{name}_scale", 0.1, scales)


def compressor(owner: str, d: int, width: int, ratio: int) -> Iterator[Weight]:
    outputs = 2 * width if ratio == 4 else width
    yield from (
        linear(f"{owner}_compressor_{name}", Type.F16, outputs, d) for name in ("kv", "gate")
    )
    yield constant(f"{owner}_compressor_ape", 0, ratio, outputs)
    yield constant(f"{owner}_compressor_norm", 1, width)


def attention_weights(config: Json, ratio: int) -> Iterator[Weight]:
    d, heads, head = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    rank, groups = config["q_lora_rank"], config["o_groups"]
    outputs = groups * config["o_lora_rank"]
    for name, width in (("attn_norm", d), ("attn_q_a_norm", rank), ("attn_kv_a_norm", head)):
        yield constant(name, 1, width)
    yield constant("attn_sinks", 0, heads)
    yield linear("attn_q_a", Type.Q8_0, rank, d)
    yield linear("attn_q_b", Type.Q8_0, heads * head, rank)
    yield linear("attn_kv", Type.Q8_0, head, d)
    yield linear("attn_output_a", Type.Q8_0, outputs, heads * head // groups)
    yield linear("attn_output_b", Type.Q8_0, d, outputs, gain=BRANCH_GAIN)
    if ratio > 0:
        yield from compressor("attn", d, head, ratio)
    if ratio == 4:
        index_heads, index_head = config["index_n_heads"], config["index_head_dim"]
        yield from compressor("indexer", d, index_head, ratio)
        yield linear("indexer.proj", Type.F16, index_heads, d)
        yield linear("indexer.attn_q_b", Type.Q8_0, index_heads * index_head, rank)


def layer_weights(config: Json, layer: int, mix: str) -> Iterator[Weight]:
    d, width = config["hidden_size"], config["moe_intermediate_size"]
    experts, streams = config["n_routed_experts"], config["hc_mult"]
    yield from attention_weights(config, config["compress_ratios"][layer])
    for name in ("hc_attn", "hc_ffn"):
        yield from mixers(name, (2 + streams) * streams, 3, streams * d)
    yield constant("ffn_norm", 1, d)
    yield linear("ffn_gate_inp", Type.F16, experts, d)
    if layer < config["num_hash_layers"]:
        table = (config["vocab_size"], config["num_experts_per_tok"])
        yield Weight("ffn_gate_tid2eid.weight", table, Type.I32)
    else:
        yield Weight("exp_probs_b.bias", (experts,))
    for suffix, (up, down), stack in (
        ("exps", MIXES[mix], [experts]),
        ("shexp", [Type.Q8_0] * 2, []),
    ):
        yield from (linear(f"ffn_{name}_{suffix}", up, *stack, width, d) for name in ("gate", "up"))
        yield linear(f"ffn_down_{suffix}", down, *stack, d, width, gain=BRANCH_GAIN)


def model_weights(config: Json, mix: str) -> Iterator[Weight]:
    d, streams = config["hidden_size"], config["hc_mult"]
    yield Weight("token_embd.weight", (config["vocab_size"], d), Type.F16, 1)
    for layer in range(config["num_hidden_layers"]):
        for weight in layer_weights(config, layer, mix):
            weight.name = f"blk.{layer}.{weight.name}"
            yield weight
    yield from mixers("output_hc", streams, 1, streams * d)
    yield constant("output_norm", 1, d)
    yield linear("output", Type.Q8_0, config["vocab_size"], d)


def random_blocks(kind: Type, count: int, scales: list[float], random: Any) -> Any:
    size = gguf.GGML_QUANT_SIZES[kind][1]
    words = random.bit_generator.random_raw(count * size // 8 + 1)
    blocks = words.view(np.uint8)[: count * size].reshape(count, size)
    if kind == Type.MXFP4:
        blocks[:, 0] = 127 + round(math.log2(scales[0]))
        return blocks
    offset, has_minimums = SCALES.get(kind, (0, False))
    head = np.array(scales[: 1 + has_minimums], np.float16).view(np.uint8)
    blocks[:, offset : offset + len(head)] = head
    return blocks


@functools.cache
def unit_scales(kind: Type) -> list[float]:
    """Those with which random blocks have a mean of 0 and a deviation of 1."""

    def values(*scales: float) -> Any:
        return gguf.dequantize(random_blocks(kind, 512, [*scales], np.random.default_rng(0)), kind)

    second = -values(1, 0).mean() / values(0, 1).mean() if kind in SCALES else 0
    return [scale / values(1, second).std() for scale in (1, second)]


def random_bytes(weight: Weight, experts: int, random: Any) -> Any:
    count = math.prod(weight.shape)
    if weight.type == Type.I32:
        firsts = random.integers(experts, size=(weight.shape[0], 1))
        steps = np.arange(weight.shape[1]) * (experts // weight.shape[1])
        return ((firsts + steps) % experts).astype(np.int32).view(np.uint8)
    if weight.type in (Type.F32, Type.F16):
        floats = weight.mean + weight.deviation * random.standard_normal(count, np.float32)
        return gguf.quantize(floats, weight.type).view(np.uint8)
    scales = [weight.deviation * scale for scale in unit_scales(weight.type)]
    return random_blocks(
        weight.type, count // gguf.GGML_QUANT_SIZES[weight.type][0], scales, random
    )


def settings(config: Json) -> dict[str, Any]:
    layers, yarn = config["num_hidden_layers"], config["rope_scaling"]
    return {
        "block_count": layers,
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "hash_layer_count": config["num_hash_layers"],
        "swiglu_clamp_exp": [float(config["swiglu_limit"])] * layers,
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": 1,
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.output_group_count": config["o_groups"],
        "attention.output_lora_rank": config["o_lora_rank"],
        "attention.sliding_window": config["sliding_window"],
        "attention.compress_ratios": config["compress_ratios"][:layers],
        "attention.compress_rope_freq_base": float(config["compress_rope_theta"]),
        "attention.indexer.head_count": config["index_n_heads"],
        "attention.indexer.key_length": config["index_head_dim"],
        "attention.indexer.top_k": config["index_topk"],
        "expert_count": config["n_routed_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_shared_count": 1,
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "expert_gating_func": 4,
        "expert_weights_norm": config["norm_topk_prob"],
        "expert_weights_scale": float(config["routed_scaling_factor"]),
        "hyper_connection.count": config["hc_mult"],
        "hyper_connection.epsilon": config["hc_eps"],
        "hyper_connection.sinkhorn_iterations": config["hc_sinkhorn_iters"],
        "rope.dimension_count": config["qk_rope_head_dim"],
        "rope.freq_base": float(config["rope_theta"]),
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": float(yarn["factor"]),
        "rope.scaling.original_context_length": yarn["original_max_position_embeddings"],
    }


def write_random_gguf(config: Json, mix: str, path: Path, hollow: bool) -> None:
    """All layers have the same routed experts, since making them takes longer than writing."""
    writer = gguf.GGUFWriter(path, "deepseek4")
    writer.add_tokenizer_model("none")
    add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    add |= {str: writer.add_string, list: writer.add_array}
    for key, value in settings(config).items():
        add[type(value)](f"deepseek4.{key}", value)
    weights = list(model_weights(config, mix))
    sizes = [math.prod(weight.byte_shape()) for weight in weights]
    for weight, size in zip(weights, sizes, strict=True):
        writer.add_tensor_info(
            weight.name, weight.byte_shape(), np.dtype(np.uint8), size, weight.type
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.Generator(np.random.SFC64(0))
    stacks: dict[str, Any] = {}
    for weight in [] if hollow else weights:
        kind = weight.name.split(".", 2)[-1]
        data = stacks.get(kind)
        if data is None:
            data = random_bytes(weight, config["n_routed_experts"], random)
        if "_exps" in kind:
            stacks[kind] = data
        writer.write_tensor_data(data)
    writer.close()
    if hollow:
        padded = (
            writer.ggml_pad(size, writer.data_alignment) for size in (path.stat().st_size, *sizes)
        )
        with path.open("r+b") as file:
            file.truncate(sum(padded))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="V4's config file, or a folder with config.json")
    parser.add_argument("out", type=Path)
    parser.add_argument("--mix", choices=MIXES, default="ds4-q2")
    parser.add_argument("--num-layers", type=positive, help="keep only the first layers")
    parser.add_argument("--vocab-size", type=positive, help="to keep the head in proportion then")
    parser.add_argument(
        "--hollow", action="store_true", help="write no weights, for --load-format dummy"
    )
    args = parser.parse_args()
    try:
        config = read_config(args.config)
        require(config.get("model_type") == "deepseek_v4", f"{args.config}: is no config of V4")
        layers = config["num_hidden_layers"]
        config["num_hidden_layers"] = min(args.num_layers or layers, layers)
        config["vocab_size"] = args.vocab_size or config["vocab_size"]
        write_random_gguf(config, args.mix, args.out, args.hollow)
    except KeyError as error:
        sys.exit(f"error: {args.config}: has no {error}")
    except (CheckError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
