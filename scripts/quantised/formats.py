"""Each format's files: a linear module's tensors, the weights that they stand for, and the config that names them."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
FP8_BLOCK, FP8_MAX = 128, 448


class Format(Protocol):
    def encode(self, weight: Tensor) -> tuple[Tensors, Tensor]:
        """The module's tensors by the last part of their names, and their dequantised weights in f32."""

    def config(self) -> dict[str, Any]:
        """The `quantization_config`."""


@dataclass(frozen=True)
class Rounded:
    """`weight = (values - zeros) * scales`, with unsigned values `[N, K]`, and zeros and scales `[N, groups]`."""

    values: Tensor
    zeros: Tensor
    scales: Tensor

    def dequantised(self) -> Tensor:
        steps = self.values.view(*self.scales.shape, -1) - self.zeros[..., None]
        return (steps * self.scales.float()[..., None]).view(self.values.shape)


def round_weight(weight: Tensor, bits: int, group: int | None, symmetric: bool, dtype: torch.dtype) -> Rounded:
    groups = weight.reshape(len(weight), -1, group or weight.shape[1])
    top, low, high = 2**bits - 1, groups.amin(2), groups.amax(2)
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).to(dtype)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    values = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    return Rounded(values.view(weight.shape).long(), zeros.long(), scales)


def words(fields: Tensor, bits: int) -> Tensor:
    """Packs the last axis into unsigned 32-bit words, lowest bits first. They are held in int64, and `int` wraps."""
    return (fields.reshape(len(fields), -1, 32 // bits) << torch.arange(0, 32, bits)).sum(2)


@dataclass(frozen=True)
class Gptq:
    bits: int
    group: int | None
    symmetric: bool = True
    act_order: bool = False

    def encode(self, weight: Tensor) -> tuple[Tensors, Tensor]:
        inputs = weight.shape[1]
        order = torch.randperm(inputs) if self.act_order else torch.arange(inputs)
        place = order.argsort()
        rounded = round_weight(weight[:, order], self.bits, self.group, self.symmetric, torch.float16)
        ones = words(torch.ones(1, 32 // self.bits, dtype=torch.long), self.bits)
        tensors = {
            "qweight": words(rounded.values[:, place], self.bits).int().T,
            "qzeros": (words(rounded.zeros.T, self.bits) - ones).int(),
            "scales": rounded.scales.T,
            "g_idx": (place // (self.group or inputs)).int(),
        }
        return tensors, rounded.dequantised()[:, place]

    def config(self) -> dict[str, Any]:
        sizes = {"bits": self.bits, "group_size": self.group or -1}
        return {"quant_method": "gptq", "sym": self.symmetric, "desc_act": self.act_order, **sizes}


@dataclass(frozen=True)
class Awq:
    group: int

    def encode(self, weight: Tensor) -> tuple[Tensors, Tensor]:
        def pack(fields: Tensor) -> Tensor:
            return words(fields.T.reshape(fields.shape[1], -1, 8)[..., AWQ_ORDER], 4).int()

        rounded = round_weight(weight, 4, self.group, symmetric=False, dtype=torch.bfloat16)
        tensors = {"qweight": pack(rounded.values), "qzeros": pack(rounded.zeros), "scales": rounded.scales.T}
        return tensors, rounded.dequantised()

    def config(self) -> dict[str, Any]:
        return {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": self.group, "zero_point": True}


@dataclass(frozen=True)
class Fp8:
    def encode(self, weight: Tensor) -> tuple[Tensors, Tensor]:
        peaks = torch.nn.functional.max_pool2d(weight.abs()[None], FP8_BLOCK, ceil_mode=True)[0]
        # Random weights would give every block much the same scale, and hide a mix-up of blocks.
        scales = (peaks / FP8_MAX * (1.1 + 3 * torch.rand(peaks.shape))).bfloat16()
        rows, columns = (torch.arange(size) // FP8_BLOCK for size in weight.shape)
        spread = scales.float()[rows][:, columns]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread

    def config(self) -> dict[str, Any]:
        block = [FP8_BLOCK, FP8_BLOCK]
        return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}


def compressed_config(form: str, group: dict[str, Any]) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], **group}},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }


@dataclass(frozen=True)
class CompressedInt4:
    group: int
    symmetric: bool = True

    def encode(self, weight: Tensor) -> tuple[Tensors, Tensor]:
        rounded = round_weight(weight, 4, self.group, self.symmetric, torch.bfloat16)
        tensors = {
            "weight_packed": words(rounded.values, 4).int(),
            "weight_scale": rounded.scales,
            "weight_shape": torch.tensor(weight.shape),
        }
        if not self.symmetric:
            tensors["weight_zero_point"] = words(rounded.zeros.T, 4).int().T
        return tensors, rounded.dequantised()

    def config(self) -> dict[str, Any]:
        weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": self.group}
        return compressed_config("pack-quantized", {"weights": weights | {"symmetric": self.symmetric}})


def int8_rows(weight: Tensor, dtype: torch.dtype) -> tuple[Tensors, Tensor]:
    rounded = round_weight(weight, 8, None, symmetric=True, dtype=dtype)
    return {"weight": (rounded.values - 128).to(torch.int8), "weight_scale": rounded.scales}, rounded.dequantised()


@dataclass(frozen=True)
class CompressedW8A8:
    def encode(self, weight: Tensor) -> tuple[Tensors, Tensor]:
        return int8_rows(weight, torch.bfloat16)

    def config(self) -> dict[str, Any]:
        int8 = {"type": "int", "num_bits": 8, "symmetric": True}
        inputs = int8 | {"strategy": "token", "dynamic": True}
        return compressed_config(
            "int-quantized", {"weights": int8 | {"strategy": "channel"}, "input_activations": inputs}
        )


@dataclass(frozen=True)
class ModelSlim:
    """A `W8A8_DYNAMIC` module. `make_static` turns one into `W8A8`."""

    def encode(self, weight: Tensor) -> tuple[Tensors, Tensor]:
        tensors, dequantised = int8_rows(weight, torch.float32)
        return tensors | {"weight_offset": torch.zeros(len(weight), 1)}, dequantised

    def config(self) -> dict[str, Any]:
        return {}


def make_static(dynamic: Tensors, inputs: Tensor, bias: Tensor, dtype: torch.dtype) -> tuple[Tensors, Tensor]:
    """The msModelSlim `W8A8` module that is calibrated on `inputs`, and the bias that its integers stand for."""
    scale = ((inputs.max() - inputs.min()) / 255).to(dtype)
    offset = (-128 - inputs.min() / scale).round()
    products = dynamic["weight_scale"][:, 0] * scale.float()
    shift = offset * dynamic["weight"].sum(1)
    quant_bias = (bias / products - shift).round()
    tensors = {
        "weight": dynamic["weight"],
        "input_scale": scale[None],
        "input_offset": offset[None].to(dtype),
        "deq_scale": products.view(torch.int32).long() if dtype == torch.float16 else products,
        "quant_bias": quant_bias.int(),
    }
    return tensors, (quant_bias + shift) * products
