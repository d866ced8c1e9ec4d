"""Quantise one matrix as each library of quantised checkpoints does, with its own packer.

Each function gives the tensors of the module, and the weight that they stand for in f32.
"""

import importlib
import importlib.util
import sys
import types
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

Tensors = dict[str, torch.Tensor]
Packed = tuple[Tensors, torch.Tensor]
E4M3_MAX = 448


def part_of(package: str, module: str) -> Any:
    """A module, without its package's own start-up, which needs an older transformers."""
    spec = importlib.util.find_spec(package) if package not in sys.modules else None
    if spec is not None:
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = list(spec.submodule_search_locations or [])
    return importlib.import_module(f"{package}.{module}")


def blocks_of(weight: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """[blocks down, blocks across, elements], with zeros in partial blocks."""
    padding = (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows)
    padded = torch.nn.functional.pad(weight, padding)
    return padded.unfold(0, rows, rows).unfold(1, columns, columns).flatten(2)


def fp8(weight: torch.Tensor, block: tuple[int, int], scale_name: str) -> Packed:
    """These files are only torch's own cast and a grid of scales."""
    scales = blocks_of(weight, *block).abs().amax(-1) / E4M3_MAX
    each = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    each = each[: weight.shape[0], : weight.shape[1]]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": codes, scale_name: scales}, codes.float() * each


def modelopt_fp8(weight: torch.Tensor) -> Packed:
    tensors, values = fp8(weight, (weight.shape[0], weight.shape[1]), "weight_scale")
    scale = tensors["weight_scale"].reshape(())
    return tensors | {"weight_scale": scale, "input_scale": torch.tensor(0.01)}, values


def modelopt_nvfp4(weight: torch.Tensor) -> Packed:
    vars(torch.jit).setdefault("script", lambda function: function)  # recent torch has none
    kind = importlib.import_module("modelopt.torch.quantization.qtensor").NVFP4QTensor
    packed, scales, whole = kind.quantize(weight, 16)
    values = packed.dequantize(
        torch.float32, scale=scales, double_scale=whole, block_sizes={-1: 16}
    )
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
    return tensors | {"input_scale": torch.tensor(0.01)}, values


def compressed(weight: torch.Tensor, packing: str, **settings: Any) -> Packed:
    args = QuantizationArgs(**settings)
    rows, columns = weight.shape
    block = args.block_structure or (1, args.group_size or columns)
    groups = blocks_of(
        weight.bfloat16(), *((rows, columns) if args.strategy == "tensor" else block)
    )
    low, high = groups.amin(-1), groups.amax(-1)
    state: Tensors = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    scales, zeros = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    state |= {"weight_scale": scales.flatten() if args.strategy == "tensor" else scales}
    state |= {"weight_zero_point": zeros}
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(packing)
    tensors = compressor.compress(state, scheme)
    if args.strategy == "tensor_group":
        return tensors, nvfp4_values(tensors)
    # It dequantises in the type of the scales.
    wide = tensors | {"weight_scale": tensors["weight_scale"].float()}
    return tensors, compressor.decompress(wide, scheme)["weight"]


def nvfp4_values(tensors: Tensors) -> torch.Tensor:
    """compressed-tensors would round these to bf16."""
    packed, scales = tensors["weight_packed"], tensors["weight_scale"].float()
    helpers = part_of("compressed_tensors", "compressors.nvfp4.helpers")
    codes = helpers.unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1]).float()
    values: torch.Tensor = codes * (scales / tensors["weight_global_scale"]).repeat_interleave(
        16, 1
    )
    return values


def rounded(
    weight: torch.Tensor, bits: int, group_of: torch.Tensor, is_symmetric: bool
) -> tuple[torch.nn.Linear, torch.Tensor, torch.Tensor]:
    """A layer with the weights rounded to their levels, its f16 scales, and its zero points."""
    groups = weight[:, group_of.argsort(stable=True)].view(len(weight), int(group_of.max()) + 1, -1)
    low, high, top = groups.amin(-1), groups.amax(-1), 2**bits - 1
    if is_symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(scales, (top + 1) / 2) if is_symmetric else (-low / scales).round()
    codes = ((weight / scales[:, group_of]).round() + zeros[:, group_of]).clamp(0, top)
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.data = (codes - zeros[:, group_of]) * scales[:, group_of]
    return layer, scales, zeros


def awq(weight: torch.Tensor, group: int) -> Packed:
    group = min(group, weight.shape[1])
    layer, scales, zeros = rounded(weight, 4, torch.arange(weight.shape[1]) // group, False)
    kind = part_of("awq", "modules.linear.gemm").WQLinear_GEMM
    packed = kind.from_linear(layer, 4, group, scales=scales.T, zeros=zeros.T)
    return dict(packed.state_dict()), layer.weight.data


def gptq(weight: torch.Tensor, bits: int, group: int, is_symmetric: bool, shuffled: bool) -> Packed:
    rows, columns = weight.shape
    group_of = (torch.randperm(columns) if shuffled else torch.arange(columns)) // group
    layer, scales, zeros = rounded(weight, bits, group_of, is_symmetric)
    kind = part_of("auto_gptq", "nn_modules.qlinear.qlinear_cuda").QuantLinear
    packed = kind(bits, group, columns, rows, bias=True)
    packed.pack(layer, scales, zeros, group_of.int())
    return dict(packed.state_dict()) | {"scales": packed.scales.half()}, layer.weight.data
