"""A GGUF of random weights with the shapes and bits that Hadal gives a V2-Lite config in MXFP4.

The weights are scaled like those of `--load-format dummy`: large embeddings and small branches, so
that a token chooses its experts, and random tokens spread over them all.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from harness.report import require
from harness.server import Json

BRANCH_GAIN = 0.05
E2M1_DEVIATION = 2.926  # Of its 16 codes.
MXFP4_BLOCK_BYTES = 17  # An E8M0 scale, then 32 values.


@dataclass
class Weight:
    name: str
    shape: tuple[int, ...]
    type: Type
    deviation: float = 0  # F32 weights are the gains of norms, and all 1.

    def byte_shape(self) -> tuple[int, ...]:
        return tuple(gguf.quant_shape_to_byte_shape(self.shape, self.type))


def check_config(config: Json) -> None:
    quantization = config.get("quantization_config") or {}
    require(
        config.get("model_type") == "deepseek_v2"
        and not config.get("q_lora_rank")
        and quantization.get("global_quant_config", {}).get("weight", {}).get("dtype") == "fp4",
        "expected the config of DeepSeek-V2-Lite with a Quark quantization_config for MXFP4",
    )


def matrix(config: Json, name: str, module: str, shape: tuple[int, ...], gain: float = 1) -> Weight:
    """`module` is the name in the checkpoint, which decides whether the matrix is quantised."""
    excluded = any(
        re.match(pattern[3:], module) if pattern.startswith("re:") else pattern == module
        for pattern in config["quantization_config"].get("exclude", [])
    )
    return Weight(name, shape, Type.BF16 if excluded else Type.MXFP4, gain / math.sqrt(shape[-1]))


def layer_weights(config: Json, layer: int) -> Iterator[Weight]:
    d, heads, latent = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    nope, rope, value = (config[f"{key}_head_dim"] for key in ("qk_nope", "qk_rope", "v"))

    def linear(name: str, module: str, *shape: int, gain: float = 1) -> Weight:
        return matrix(config, f"blk.{layer}.{name}", f"model.layers.{layer}.{module}", shape, gain)

    def ffn(suffix: str, module: str, width: int, *stack: int) -> Iterator[Weight]:
        yield linear(f"ffn_gate{suffix}", f"{module}.gate_proj", *stack, width, d)
        yield linear(f"ffn_up{suffix}", f"{module}.up_proj", *stack, width, d)
        yield linear(f"ffn_down{suffix}", f"{module}.down_proj", *stack, d, width, gain=BRANCH_GAIN)

    for name, width in (("attn_norm", d), ("attn_kv_a_norm", latent), ("ffn_norm", d)):
        yield Weight(f"blk.{layer}.{name}", (width,), Type.F32)
    yield linear("attn_q", "self_attn.q_proj", heads * (nope + rope), d)
    yield linear("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", latent + rope, d)
    yield linear(
        "attn_k_b", "self_attn.kv_b_proj", heads, latent, nope, gain=(nope / latent) ** 0.5
    )
    yield linear("attn_v_b", "self_attn.kv_b_proj", heads, value, latent)
    yield linear("attn_output", "self_attn.o_proj", d, heads * value, gain=BRANCH_GAIN)
    if layer < config["first_k_dense_replace"]:
        yield from ffn("", "mlp", config["intermediate_size"])
        return
    experts, width = config["n_routed_experts"], config["moe_intermediate_size"]
    yield linear("ffn_gate_inp", "mlp.gate", experts, d)
    yield from ffn("_exps", "mlp.experts.0", width, experts)
    yield from ffn("_shexp", "mlp.shared_experts", width * config["n_shared_experts"])


def model_weights(config: Json, num_layers: int) -> Iterator[Weight]:
    table = (config["vocab_size"], config["hidden_size"])
    yield Weight("token_embd", table, Type.BF16, 1)
    for layer in range(num_layers):
        yield from layer_weights(config, layer)
    yield Weight("output_norm", table[1:], Type.F32)
    yield matrix(config, "output", "lm_head", table)


def random_bytes(weight: Weight, bits: np.random.SFC64) -> Any:
    size = math.prod(weight.byte_shape())
    if weight.type == Type.F32:
        return np.ones(weight.shape, np.float32).view(np.uint8)
    if weight.type == Type.BF16:
        floats = np.linspace(-1, 1, 256, dtype=np.float32) * (math.sqrt(3) * weight.deviation)
        choices = gguf.quantize(floats, weight.type).view(np.uint16)
        return choices[bits.random_raw(size // 16).view(np.uint8)].view(np.uint8)
    data = bits.random_raw(size // 8).view(np.uint8)
    data[::MXFP4_BLOCK_BYTES] = 127 + round(math.log2(weight.deviation / E2M1_DEVIATION))
    return data


def add_settings(writer: gguf.GGUFWriter, config: Json, num_layers: int) -> None:
    latent, rope = config["kv_lora_rank"], config["qk_rope_head_dim"]
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(num_layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    # Absorbed MLA, which llama.cpp runs as one shared key and value.
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(0)
    writer.add_kv_lora_rank(latent)
    writer.add_key_length(latent + rope)
    writer.add_value_length(latent)
    writer.add_key_length_mla(config["qk_nope_head_dim"] + rope)
    writer.add_value_length_mla(config["v_head_dim"])
    writer.add_rope_dimension_count(rope)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_leading_dense_block_count(config["first_k_dense_replace"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_count(config["n_routed_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_shared_count(config["n_shared_experts"])
    writer.add_expert_weights_scale(config["routed_scaling_factor"])
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SOFTMAX)


def write_random_gguf(config: Json, num_layers: int, path: Path) -> None:
    """Holds one tensor in memory at a time."""
    check_config(config)
    weights = list(model_weights(config, num_layers))
    writer = gguf.GGUFWriter(path, "deepseek2")
    add_settings(writer, config, num_layers)
    for weight in weights:
        shape = weight.byte_shape()
        writer.add_tensor_info(
            f"{weight.name}.weight", shape, np.dtype(np.uint8), math.prod(shape), weight.type
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    bits = np.random.SFC64(0)
    for weight in weights:
        writer.write_tensor_data(random_bytes(weight, bits))
    writer.close()
