"""The random models: a few layers each, with a small vocabulary."""

from typing import Any

Config = dict[str, Any]

_COMMON: Config = {
    "bos_token_id": 0,
    "eos_token_id": 1,
    "hidden_act": "silu",
    "max_position_embeddings": 163840,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "vocab_size": 16384,
}
_FP8_BLOCKS: Config = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "scale_fmt": "ue8m0",
    "weight_block_size": [128, 128],
}
_FP8_CHANNELS: Config = {
    "quant_method": "quark",
    "global_quant_config": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}},
    "exclude": ["lm_head", "re:.*mlp.gate$"],
}


def _yarn(factor: int, length: int, **more: float) -> Config:
    fixed = {"type": "yarn", "beta_fast": 32, "beta_slow": 1}
    return {**fixed, "factor": factor, "original_max_position_embeddings": length, **more}


def _architecture(model_type: str, name: str) -> Config:
    return {**_COMMON, "model_type": model_type, "architectures": [f"{name}ForCausalLM"]}


_MLA: Config = {
    "first_k_dense_replace": 1,
    "kv_lora_rank": 512,
    "moe_layer_freq": 1,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_V2_LITE: Config = {
    **_architecture("deepseek_v2", "DeepseekV2"),
    **_MLA,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "norm_topk_prob": False,
    "num_attention_heads": 16,
    "num_experts_per_tok": 6,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "rope_scaling": _yarn(40, 4096, mscale=0.707, mscale_all_dim=0.707),
    "routed_scaling_factor": 1.0,
    "scoring_func": "softmax",
    "topk_group": 1,
    "topk_method": "greedy",
}
_LARGE_MOE: Config = {
    "moe_intermediate_size": 2048,
    "n_routed_experts": 32,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 0,
    "quantization_config": _FP8_BLOCKS,
    "topk_method": "noaux_tc",
}
_V3: Config = {
    **_architecture("deepseek_v3", "DeepseekV3"),
    **_MLA,
    **_LARGE_MOE,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "n_group": 8,
    "num_attention_heads": 128,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "rope_scaling": _yarn(40, 4096, mscale=1.0, mscale_all_dim=1.0),
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_group": 4,
}
_V32: Config = {
    **_V3,
    **_architecture("deepseek_v32", "DeepseekV32"),
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 2048,
}
_V4_FLASH: Config = {
    **_architecture("deepseek_v4", "DeepseekV4"),
    **_LARGE_MOE,
    "compress_ratios": [0, 4, 128],
    "compress_rope_theta": 160000,
    "expert_dtype": "fp4",
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "head_dim": 512,
    "hidden_size": 4096,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 512,
    "max_position_embeddings": 1048576,
    "num_attention_heads": 64,
    "num_experts_per_tok": 6,
    "num_hash_layers": 1,
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "q_lora_rank": 1024,
    "qk_rope_head_dim": 64,
    "rope_scaling": _yarn(16, 65536),
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "sliding_window": 128,
    "swiglu_limit": 10.0,
}
# The widths of DeepSeek-R1-Distill-Qwen-1.5B.
_QWEN2: Config = {
    **_architecture("qwen2", "Qwen2"),
    "head_dim": 128,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
}
# The widths of DeepSeek-R1-0528-Qwen3-8B, with an original length that the test's tokens exceed.
_QWEN3: Config = {
    **_architecture("qwen3", "Qwen3"),
    "head_dim": 128,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_scaling": _yarn(4, 256),
    "rope_theta": 1000000.0,
}
# The widths of Llama 3.2 1B, with an original length that the test's tokens exceed.
_LLAMA3: Config = {
    **_architecture("llama", "Llama"),
    "head_dim": 64,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "high_freq_factor": 4.0,
        "low_freq_factor": 1.0,
        "original_max_position_embeddings": 256,
    },
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}

CONFIGS: dict[str, Config] = {
    "v2-lite": _V2_LITE,
    "v3.2": _V32,
    "v4-flash": _V4_FLASH,
    "v2-lite-f16": {**_V2_LITE, "torch_dtype": "float16"},
    "v3-fp8-channel": {**_V3, "quantization_config": _FP8_CHANNELS},
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "llama3": _LLAMA3,
}

_TINY_LIMITS = {
    "hidden_size": 256,
    "index_n_heads": 32,
    "intermediate_size": 448,
    "moe_intermediate_size": 128,
    "n_group": 4,
    "n_routed_experts": 16,
    "num_attention_heads": 4,
    "num_experts_per_tok": 4,
    "o_groups": 2,
    "o_lora_rank": 128,
    "q_lora_rank": 128,
    "topk_group": 2,
    "vocab_size": 1024,
}


def shrink(config: Config) -> Config:
    """The same architecture and head widths, small enough for a CPU."""
    tiny = config | {
        key: min(config[key], limit) for key, limit in _TINY_LIMITS.items() if config.get(key)
    }
    tiny["num_key_value_heads"] = min(
        config["num_key_value_heads"], 4 if "kv_lora_rank" in config else 2
    )
    if "index_topk" in config:
        # The text is a fifth as long, and the indexer should keep about the same share of it.
        tiny["index_topk"] = config["index_topk"] * 3 // 16
    return tiny
