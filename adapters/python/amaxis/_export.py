"""Writes a transformers model in FP8, for serving. See docs/export.md."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from . import _C
from ._layer import STATE_KEY
from ._names import named_modules
from ._ranks import Ranks


class ExportReport(NamedTuple):
    block_size: int
    quantized: list[str]
    #: Chosen, but left as they are, because the blocks do not divide them.
    skipped: list[str]


def export(
    model: torch.nn.Module,
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.bfloat16,
    block_size: int = 0,
    layers: Sequence[str] = (),
    keep: Sequence[str] = (),
) -> ExportReport | None:
    """Makes a folder that transformers and vLLM load. The weights are unchanged.

    Parameters that are not quantized get `dtype`. All ranks call this together; the first writes,
    and the others return None.
    """
    from safetensors.torch import load_file

    pretrained = next((each for each in named_modules(model) if _is_pretrained(each)), None)
    if pretrained is None:
        raise _C.Error("export: expected a transformers model")
    writes = Ranks(None).rank == 0
    weights = _whole_weights(pretrained, dtype, keeps=writes)
    if not writes:
        return None
    with tempfile.TemporaryDirectory() as scratch:
        # Only transformers knows under which names its checkpoints have the tensors.
        pretrained.save_pretrained(scratch, state_dict=weights)
        config = type(pretrained.config).from_pretrained(scratch)
        config.dtype = dtype
        saved = {}
        for shard in Path(scratch).glob("*.safetensors"):
            saved.update(load_file(shard))
        globs = [[given] if isinstance(given, str) else given for given in (layers, keep)]
        report = _C.export_model(Path(folder), saved, config.to_json_string(), block_size, *globs)
        for settings in Path(scratch).glob("generation_config.json"):
            shutil.copy(settings, folder)
    return ExportReport(*report)


def _is_pretrained(module: torch.nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


@torch.no_grad()
def _whole_weights(model: Any, dtype: torch.dtype, keeps: bool) -> dict[str, torch.Tensor]:
    """On the CPU. Tied weights stay one tensor."""
    weights, copies = {}, {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name.endswith(STATE_KEY):
            continue
        if "lora_" in name:
            raise _C.Error("export: the model has LoRA adapters; merge them first")
        if tensor not in copies:
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach()
            narrows = isinstance(tensor, torch.nn.Parameter) and whole.is_floating_point()
            copies[tensor] = whole.to("cpu", dtype if narrows else whole.dtype) if keeps else None
        weights[name] = copies[tensor]
    return weights
