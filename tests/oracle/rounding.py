"""Makes a float32 transformers model round where a fast back end does.

Activations are BF16 between steps, and sums are float32. The input of a matrix stored in FP8 blocks
is rounded further, to E4M3 with one scale per 128. Routers, mHC, compressors and the logits keep
float32 results. With packed caches, entries and index keys are rounded as in training.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from oracle import formats
from oracle.formats import round_bf16, round_fp8_groups
from oracle.weights import Tensors

ROPE_WIDTH = 64
V4_ENTRY_GROUP = 64
QUERIES_PER_BLOCK = 256

# By transformers' names.
_FLOAT32_RESULTS = re.compile(r"lm_head|mlp\.gate\.|weights_proj|compressor.*\.(kv|gate)_proj")
_MHC = re.compile(r"_hc\.|hc_head")


def _patch_attention(model: torch.nn.Module, wrap: Callable[..., Any]) -> Any:
    """`wrap` takes the model's attention function, then that function's arguments."""
    source = sys.modules[type(model).__module__]
    attend = source.eager_attention_forward
    return mock.patch.object(
        source, "eager_attention_forward", lambda *args, **kwargs: wrap(attend, *args, **kwargs)
    )


def attention_in_blocks(model: torch.nn.Module) -> Any:
    """A context in which attention never holds the scores of all queries at once."""

    def attend_in_blocks(attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        module, queries, keys, values, mask = args
        blocks = zip(
            queries.split(QUERIES_PER_BLOCK, 2), mask.split(QUERIES_PER_BLOCK, 2), strict=True
        )
        outputs = [attend(module, q, keys, values, rows, **kwargs)[0] for q, rows in blocks]
        return torch.cat(outputs, 1), None

    return _patch_attention(model, attend_in_blocks)


class _Rounding(TorchFunctionMode):
    """Routed experts and index scores are not modules, so this intercepts their products."""

    def __init__(self, model: torch.nn.Module, fp8_block_weights: Tensors, packed: bool) -> None:
        super().__init__()
        self.packed = packed
        self.is_v4 = model.config.model_type == "deepseek_v4"
        self.names = {p.data_ptr(): name for name, p in model.named_parameters()}
        self.names[model.lm_head.weight.data_ptr()] = "lm_head"
        # kv_b_proj is folded into the queries and outputs, so the latent never passes through it.
        self.fp8_weights = {
            weight.data_ptr() for name, weight in fp8_block_weights.items() if "kv_b" not in name
        }
        self.in_attention = False
        self.index_scores_are_next = False

    def __torch_function__(
        self, func: Any, _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear:
            return self.linear(*args, **(kwargs or {}))
        if func is torch.matmul and self.in_attention:
            args = [round_bf16(x) for x in args]
        elif func is torch.matmul and self.index_scores_are_next:
            self.index_scores_are_next = False
            args = [self.round_index(args[0]), self.round_index(args[1].mT).mT]
        return func(*args, **(kwargs or {}))

    def round_input(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        x = round_bf16(x)
        is_fp8 = weight.data_ptr() in self.fp8_weights
        return round_fp8_groups(x, formats.FP8_BLOCK) if is_fp8 else x

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
        name = self.names.get(weight.data_ptr(), "")
        if _MHC.search(name):
            return F.linear(x, weight, bias)
        y = F.linear(self.round_input(x, weight), weight, bias)
        return y if _FLOAT32_RESULTS.search(name) else round_bf16(y)

    def round_index(self, x: torch.Tensor) -> torch.Tensor:
        if not self.packed:
            return round_bf16(x)
        x = formats.hadamard(x)
        return formats.round_mxfp4(x) if self.is_v4 else round_fp8_groups(x, x.shape[-1])

    def attend(self, attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        module, queries, keys, values, mask = args
        if self.packed and self.is_v4:
            plain = round_fp8_groups(keys[..., :-ROPE_WIDTH], V4_ENTRY_GROUP)
            keys = values = torch.cat([plain, keys[..., -ROPE_WIDTH:]], -1)
        self.in_attention = True
        output, _ = attend(module, queries, keys, values, mask, **kwargs)
        self.in_attention = False
        return round_bf16(output), None

    def hook(self, name: str, module: torch.nn.Module) -> Any:
        """Rounds what no intercepted product covers. Returns the hook's handle, or None."""
        if re.search(r"layers\.\d+$", name):
            return module.register_forward_hook(lambda _m, _x, y: round_bf16(y))
        if name.endswith(("post_attention_layernorm", "ffn_hc")):
            # In place, because the layer also keeps this tensor as its residual.
            return module.register_forward_pre_hook(lambda _m, x: x[0].copy_(round_bf16(x[0])))
        if name.endswith("o_a_proj"):
            return module.register_forward_pre_hook(lambda m, x: self.round_input(x[0], m.weight))
        if name.endswith("kv_a_layernorm") and self.packed:
            return module.register_forward_hook(
                lambda _m, _x, y: round_fp8_groups(y, formats.FP8_BLOCK)
            )
        if name.endswith("indexer"):
            return module.register_forward_pre_hook(
                lambda _m, _x: setattr(self, "index_scores_are_next", True)
            )
        return None


@contextmanager
def simulated_rounding(
    model: torch.nn.Module, fp8_block_weights: Tensors, packed_caches: bool
) -> Iterator[None]:
    rounding = _Rounding(model, fp8_block_weights, packed_caches)
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if handle := rounding.hook(name, module):
                stack.callback(handle.remove)
        stack.enter_context(_patch_attention(model, rounding.attend))
        stack.enter_context(rounding)
        yield
