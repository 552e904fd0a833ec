"""What FSDP2 puts in a parameter's place, while a weight is gathered in FP8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import _C

_aten = torch.ops.aten
_ALIASES = {_aten.alias, _aten.as_strided, _aten.detach, _aten.view}
_FACTORIES = {_aten.empty_like, _aten.zeros_like, _aten.new_empty, _aten.new_zeros}


class GatheredWeight(Tensor):
    """FP8 codes under the float type that the weight's gradient has. Their layer has the scale."""

    codes: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: type[GatheredWeight], codes: Tensor, dtype: torch.dtype) -> Any:
        return Tensor._make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=codes.device)

    def __init__(self, codes: Tensor, dtype: torch.dtype) -> None:
        self.codes = codes

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "amaxis":
            return func(*tree_map_only(cls, lambda weight: weight.codes, args), **(kwargs or {}))
        weight, *rest = args
        if func.overloadpacket in _FACTORIES:
            plain = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
            return func(plain, *rest, **(kwargs or {}))
        if func.overloadpacket in _ALIASES and (not rest or tuple(rest[0]) == weight.shape):
            return cls(weight.codes, weight.dtype)
        raise _C.Error(
            f"{func}: this weight is gathered in FP8, so only its own layer can read it; "
            "make the model's first hooks with fp8_gather=False"
        )

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes"], self.dtype

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], dtype: torch.dtype, size: Any, stride: Any
    ) -> GatheredWeight:
        return GatheredWeight(inner["codes"], dtype)

    def __repr__(self) -> str:
        return f"GatheredWeight({tuple(self.shape)}, {self.codes.dtype})"
