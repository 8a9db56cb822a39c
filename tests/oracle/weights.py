"""Gives a model random weights that its published format holds exactly, and saves them in it."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file

from oracle import formats
from oracle.configs import Config

Tensors = dict[str, torch.Tensor]

# By published name.
_KEPT_IN_F32 = re.compile(r"hc_|attn_sink|\.ape$|gate\.bias|correction_bias|\.k_norm")
_NEVER_QUANTISED = re.compile(r"embed|head\.|\.gate\.|compressor|weights_proj")


@dataclass
class SavedModel:
    folder: Path
    # The model's own float32 matrices that are stored in FP8 blocks, by published name.
    fp8_block_weights: Tensors = field(default_factory=dict)


def _randomize_matrix(matrix: torch.Tensor) -> None:
    rows, cols = matrix.shape
    matrix.normal_(std=cols**-0.5)
    # Blocks of unequal size get unequal scales, so that taking the wrong scale shows.
    for length, view in ((cols, matrix), (rows, matrix.T)):
        sizes = matrix.new_empty(math.ceil(length / formats.FP8_BLOCK)).uniform_(0.5, 1.5)
        view *= formats.spread(sizes, formats.FP8_BLOCK, length)


def _randomize(config: Config, name: str, tensor: torch.Tensor) -> None:
    if name.endswith("tid2eid"):
        keys = torch.rand(len(tensor), config["n_routed_experts"], device=tensor.device)
        tensor.copy_(keys.topk(tensor.shape[1]).indices)
    elif re.search(r"gate\.(e_score_correction_)?bias", name):
        tensor.normal_(std=0.05)
    elif name.endswith(("kv_norm.weight", "attn.compressor.norm.weight")):
        # V4's keys set how sharp its attention is. Flat attention averages mistakes away, and very
        # sharp attention buries them under the noise of rounding.
        tensor.normal_(1.4, 0.14)
    elif name.endswith(("norm.weight", "scale")):
        tensor.normal_(1, 0.1)
    elif tensor.dim() == 1 or name.endswith(".ape"):
        tensor.normal_(std=0.5)
    elif "embed" in name and not config["tie_word_embeddings"]:
        tensor.normal_()
    else:
        _randomize_matrix(tensor)


# Each of these rounds `weight` in place, and returns its stored values and scales.


def _quantize_fp8_channels(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = weight.abs().amax(1) / formats.E4M3_MAX
    values = formats.round_e4m3(weight / scales[:, None])
    weight.copy_(values * scales[:, None])
    return values.to(torch.float8_e4m3fn), scales


def _quantize_fp8_blocks(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    block, (rows, cols) = formats.FP8_BLOCK, weight.shape
    maxima = formats.group_maxima(formats.group_maxima(weight, block).T, block).T
    scales = formats.power_of_two_above(maxima.contiguous() / formats.E4M3_MAX)
    scale = formats.spread(formats.spread(scales.T, block, rows).T, block, cols)
    values = formats.round_e4m3(weight / scale)
    weight.copy_(values * scale)
    return values.to(torch.float8_e4m3fn), scales


def _quantize_mxfp4(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = formats.mxfp4_scales(weight)
    scale = formats.spread(scales, formats.MXFP4_GROUP, weight.shape[1])
    values = formats.round_e2m1(weight / scale)
    weight.copy_(values * scale)
    codes = formats.to_e2m1_codes(values)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).view(torch.int8), scales


def _store(config: Config, name: str, tensor: torch.Tensor, saved: SavedModel) -> Tensors:
    """Rounds `tensor` in place, and returns what the checkpoint holds for it."""
    if not tensor.is_floating_point() or _KEPT_IN_F32.search(name):
        return {name: tensor}
    method = config.get("quantization_config", {}).get("quant_method")
    if method is None or tensor.dim() == 1 or _NEVER_QUANTISED.search(name):
        values = tensor.to(getattr(torch, config["torch_dtype"]))
        tensor.copy_(values)
        return {name: values}

    if method == "quark":
        values, scales = _quantize_fp8_channels(tensor)
        return {name: values, name + "_scale": scales}
    if config.get("expert_dtype") == "fp4" and ".experts." in name:
        values, scales = _quantize_mxfp4(tensor)
    else:
        values, scales = _quantize_fp8_blocks(tensor)
        saved.fp8_block_weights[name] = tensor
    if config["model_type"] == "deepseek_v4":
        return {name: values, name.removesuffix("weight") + "scale": formats.to_e8m0(scales)}
    return {name: values, name + "_scale_inv": scales}


def randomize_and_save(config: Config, tensors: Tensors, folder: Path) -> SavedModel:
    """`tensors` maps published names to views of the model's own tensors."""
    saved = SavedModel(folder)
    stored: Tensors = {}
    for name, tensor in tensors.items():
        if name == "lm_head.weight" and config["tie_word_embeddings"]:
            continue
        _randomize(config, name, tensor)
        for key, value in _store(config, name, tensor, saved).items():
            stored[key] = value.contiguous().cpu()
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return saved
