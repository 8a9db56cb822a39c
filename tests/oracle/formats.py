"""The narrow number formats, on tensors of any device. Groups run along the last axis."""

import functools

import torch
import torch.nn.functional as F

E4M3_MAX = 448
E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
FP8_BLOCK = 128
MXFP4_GROUP = 32


def power_of_two_above(x: torch.Tensor) -> torch.Tensor:
    mantissa, exponent = torch.frexp(x)
    bits = (exponent - (mantissa == 0.5).int() + 127).clamp(min=1) << 23
    return bits.view(torch.float32)


def to_e8m0(power_of_two: torch.Tensor) -> torch.Tensor:
    return (power_of_two.view(torch.int32) >> 23).to(torch.uint8).view(torch.float8_e8m0fnu)


def to_e2m1_codes(x: torch.Tensor) -> torch.Tensor:
    """`x` holds E2M1 values."""
    magnitudes = torch.bucketize(x.abs(), x.new_tensor(E2M1_VALUES), out_int32=True)
    return (magnitudes + 8 * (x < 0)).to(torch.uint8)


def group_maxima(x: torch.Tensor, group: int) -> torch.Tensor:
    """The last group may be partial."""
    return F.pad(x.abs(), (0, -x.shape[-1] % group)).unflatten(-1, (-1, group)).amax(-1)


def spread(scales: torch.Tensor, group: int, width: int) -> torch.Tensor:
    """One scale for each element, from one for each group."""
    return scales.repeat_interleave(group, -1)[..., :width]


def round_bf16(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16().float()


def round_e4m3(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float()


def round_e2m1(x: torch.Tensor) -> torch.Tensor:
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return (x / step).round() * step


def round_fp8_groups(x: torch.Tensor, group: int) -> torch.Tensor:
    scales = power_of_two_above(group_maxima(x, group).clamp(min=1e-4) / E4M3_MAX)
    scale = spread(scales, group, x.shape[-1])
    return round_e4m3(x / scale) * scale


def mxfp4_scales(x: torch.Tensor) -> torch.Tensor:
    return power_of_two_above(group_maxima(x, MXFP4_GROUP) / E2M1_VALUES[-1])


def round_mxfp4(x: torch.Tensor) -> torch.Tensor:
    scale = spread(mxfp4_scales(x), MXFP4_GROUP, x.shape[-1])
    return round_e2m1(x / scale) * scale


def hadamard(x: torch.Tensor) -> torch.Tensor:
    """The orthonormal Walsh-Hadamard transform."""
    width = x.shape[-1]
    factors = [x.new_tensor([[1, 1], [1, -1]])] * (width.bit_length() - 1)
    return x @ functools.reduce(torch.kron, factors) * width**-0.5
