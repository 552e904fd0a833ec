"""The names by which recipes and logs know a model's modules."""

import torch
from torch.nn.parallel import DistributedDataParallel

_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def named_modules(model: torch.nn.Module) -> dict[torch.nn.Module, str]:
    """Qualified names, without the parts that DDP, compiling and recomputation add."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    names = {model: ""}
    for parent in model.modules():
        for part, child in parent.named_children():
            is_wrapped = part in _WRAPPED or isinstance(parent, DistributedDataParallel)
            names.setdefault(child, names[parent] if is_wrapped else joined(names[parent], part))
    return names


def joined(parent: str, part: str) -> str:
    return f"{parent}.{part}" if parent else part
