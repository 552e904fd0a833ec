"""Makes FSDP2 gather weights as FP8 codes, where one scale covers a whole weight.

Before a step's first pass, the ranks share all weights' amaxes in one collective, and each casts
its own shards. FSDP2 asks a shard for `fsdp_pre_all_gather` and `fsdp_post_all_gather`. They are
set on the plain tensor, so optimizers and checkpoints see no subclass.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard

from . import _C
from ._gathered import GatheredWeight
from ._layer import Layer, Place
from ._ranks import Ranks

_CODE_TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class _Projection:
    """The shards under one scale: one parameter's, or those of an MLP's gate and up."""

    def __init__(self, layer: Layer, index: int, places: list[Place], code_type: torch.dtype):
        self.core = layer._core
        self.index = index
        self.places = places
        self.parameters = [getattr(*place) for place in places]
        self.code_type = code_type
        self.float_type: torch.dtype | None = None  # FSDP2 tells it with the first gather
        self.codes = torch.empty(0)  # bytes [parameters, padded rows, columns]
        self.versions: list[int] = []

    def shards(self) -> list[Tensor]:
        return [parameter._local_tensor for parameter in self.parameters]

    def _current_versions(self) -> list[int]:
        # Not those of the shards, which one rank alone may change. All must decide alike.
        return [_C.optimizer_steps(), *(parameter._version for parameter in self.parameters)]

    def is_cast(self) -> bool:
        return self.core.has_cast_shard(self.index) and self.versions == self._current_versions()

    def cast(self, amax: Tensor) -> None:
        """Shards are first rounded as a 16-bit gather would round them, and so is their amax."""
        whole, shards = self.parameters[0], self.shards()
        padded_rows = math.ceil(whole.size(0) / whole.device_mesh.size(-1))
        rows = shards[0].new_zeros((len(shards), padded_rows, whole.size(1)), dtype=self.float_type)
        for padded, shard in zip(rows, shards, strict=True):
            padded[: len(shard)].copy_(shard.view(-1, whole.size(1)))
        if self.codes.shape != rows.shape:  # then kept, as other streams read it
            self.codes = torch.empty_like(rows, dtype=torch.uint8)
        codes = self.codes.view(self.code_type).flatten(0, 1)
        self.core.cast_shard(self.index, rows.flatten(0, 1), amax, codes)
        self.versions = self._current_versions()


class _Extension:
    """FSDP2's two calls, for one parameter."""

    def __init__(self, gather: Fp8Gather, projection: _Projection, position: int) -> None:
        self._gather = gather
        self._projection = projection
        self._position = position

    def __deepcopy__(self, memo: object) -> _Extension:
        return self

    def before(
        self, mesh: Any, outer_size: Any, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Tensor], None]:
        projection = self._projection
        if projection.float_type is None:
            projection.float_type = mp_policy.param_dtype or projection.parameters[0].dtype
            self._gather.cast([projection])
        elif not projection.is_cast():  # the pass did not begin at the model's root
            self._gather.cast_all()
        if self._gather.cast_is_done is not None:  # FSDP2 gathers on streams of its own
            self._gather.cast_is_done.wait()
        return (projection.codes[self._position],), None

    def after(
        self, gathered: tuple[Tensor], metadata: None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, tuple[()]] | None:
        if out is not None:  # FSDP2 has filled the same storage again
            return None
        rows, columns = self._projection.parameters[self._position].shape
        codes = gathered[0].view(self._projection.code_type).view(-1, columns)[:rows]
        return GatheredWeight(codes, dtype), ()


class Fp8Gather:
    def __init__(self, model: torch.nn.Module, layers: list[Layer], ranks: Ranks) -> None:
        self._ranks = ranks
        self._was_training = False
        self.cast_is_done: torch.cuda.Event | None = None
        uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
        self._projections = [
            projection
            for layer in layers
            if layer._is_fsdp_managed_module
            for projection in _projections_of(layer, uses)
        ]
        if not self._projections:
            return
        self._extend_shards(replace=True)
        root = next((each for each in model.modules() if isinstance(each, FSDPModule)), model)
        root.register_forward_pre_hook(self._begin_pass, prepend=True)

    @torch.compiler.disable
    def _begin_pass(self, root: torch.nn.Module, inputs: object) -> None:
        """As with whole weights, a cast serves only the training passes of one step."""
        self._extend_shards()  # a load or a move can give a parameter a new shard
        trains = root.training and torch.is_grad_enabled()
        goes_on_training, self._was_training = trains and self._was_training, trains
        if not (goes_on_training and all(each.is_cast() for each in self._gathered())):
            self.cast_all()

    def _gathered(self) -> list[_Projection]:
        return [each for each in self._projections if each.float_type is not None]

    def _extend_shards(self, replace: bool = False) -> None:
        for projection in self._projections:
            for position, place in enumerate(projection.places):
                if isinstance(parameter := getattr(*place), DTensor):
                    projection.parameters[position] = parameter
                shard = projection.parameters[position]._local_tensor
                if replace or not _is_extended(shard):
                    extension = _Extension(self, projection, position)
                    shard.fsdp_pre_all_gather = extension.before
                    shard.fsdp_post_all_gather = extension.after
                    shard.__getstate__ = dict  # a saved shard goes without those two
                    projection.versions = []

    def cast_all(self) -> None:
        self.cast(self._gathered())

    @torch.no_grad()
    def cast(self, projections: list[_Projection]) -> None:
        """All ranks call this together."""
        if not projections:
            return
        # Two for each projection, so that they fill a matrix.
        shards = [projection.shards()[end] for projection in projections for end in (0, -1)]
        amaxes = _amaxes(shards).view(-1, 2).amax(dim=1)
        self._ranks.all_reduce(amaxes, takes_max=True)
        rounded = {
            kind: amaxes.to(kind).float() for kind in {each.float_type for each in projections}
        }
        with torch.inference_mode(False):
            for index, projection in enumerate(projections):
                projection.cast(rounded[projection.float_type][index : index + 1])
        if amaxes.is_cuda:
            self.cast_is_done = torch.cuda.current_stream().record_event()


def _amaxes(shards: list[Tensor]) -> Tensor:
    """FP32. A NaN becomes an infinity, which a collective's max cannot lose."""
    distinct = [shard for shard in dict.fromkeys(shards) if shard.numel() > 0]
    found = dict(
        zip(distinct, torch._foreach_norm(distinct, math.inf) if distinct else (), strict=True)
    )
    zero = shards[0].new_zeros(())
    amaxes = torch.stack([found.get(shard, zero) for shard in shards]).float()
    return amaxes.nan_to_num(nan=math.inf, posinf=math.inf)


def _is_extended(shard: Tensor) -> bool:
    return hasattr(shard, "fsdp_pre_all_gather")


def refuse_earlier_gather(model: torch.nn.Module) -> None:
    shards = (getattr(each, "_local_tensor", each) for each in model.parameters())
    if any(map(_is_extended, shards)):
        raise _C.Error(
            "StepHooks: fp8_gather: earlier hooks have made FSDP2 gather in FP8 for good"
        )


def _is_sharded_by_rows(parameter: Tensor) -> bool:
    """On the device that gathers it, which an offloaded shard is not."""
    if not isinstance(parameter, DTensor):
        return False
    *outer, inner = parameter.placements
    by_rows = inner == Shard(0) and all(each == Replicate() for each in outer)
    shard = parameter._local_tensor
    is_offloaded = shard.is_cpu and parameter.device_mesh.device_type != "cpu"
    return bool(by_rows and not is_offloaded and type(shard) is Tensor)


def _projections_of(layer: Layer, uses: Counter[int]) -> list[_Projection]:
    projections = []
    states = list(layer.scaling_state().values())
    for index, places in enumerate(layer._gatherable()):
        settings = states[index].settings
        parameters = [getattr(*place) for place in places]
        if settings["scaling"] not in ("current", "delayed"):
            continue
        # Whatever else has a tied weight reads it as floats.
        if not all(_is_sharded_by_rows(each) and uses[id(each)] == 1 for each in parameters):
            continue
        if layer._core.has_run and not _is_extended(parameters[0]._local_tensor):
            warnings.warn(
                "amaxis: FSDP2 has gathered the weights before, so it will not do so in FP8; "
                "make the StepHooks before the first forward pass",
                stacklevel=5,
            )
            continue
        code_type = _CODE_TYPES[settings["formats"]["weight"]]
        projections.append(_Projection(layer, index, places, code_type))
    return projections
