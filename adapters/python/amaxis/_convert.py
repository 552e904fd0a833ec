"""Turns a model's Linears and gated MLPs into amaxis's, in place, and back."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch.nn import Module

from . import _C, nn
from ._fused_mlp import GATE_UP, FusedMlp
from ._names import joined, named_modules
from ._recipe import Recipe, RecipeSource
from ._recognize import GatedMlp, recognize

Model = TypeVar("Model", bound=Module)

#: Where a converted model keeps its recipe, so that one without FP8 can still have hooks.
RECIPE_ATTRIBUTE = "_amaxis_recipe"

_HEADS = {"lm_head", "head", "classifier", "score", "embed_out", "output_layer"}


def convert(
    model: Model,
    recipe: RecipeSource = "current",
    *,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    fuse: bool = True,
) -> Model:
    """Makes an `amaxis.nn.Linear` of each `torch.nn.Linear` that the recipe puts in FP8.

    It leaves out the output head, routers and LoRA's adapters, unless a glob in `include` or an
    override of the recipe names them, and those that a glob in `exclude` names. With `fuse`, the
    gated MLPs that it recognises run as one layer. All parameters stay, under the same names.
    """
    recipe = Recipe(recipe)
    names = named_modules(model)
    linears = {module: name for module, name in names.items() if type(module) is torch.nn.Linear}
    if getattr(model, RECIPE_ATTRIBUTE, recipe) != recipe:
        raise _C.Error("convert: the model was converted with another recipe; revert it first")
    included = _matching("include", include, names)
    excluded = _matching("exclude", exclude, names)
    by_default = _usually_left_out(names)
    chosen = {
        linear: name
        for linear, name in linears.items()
        if recipe.resolve(name or "linear")["scaling"] != "none"
        and linear not in excluded
        and (linear not in by_default or linear in included or _is_named_by(recipe, name))
    }
    for linear, name in chosen.items():
        _refuse_replaced_forward(linear, name)
    mlps = _fusable_mlps(names, chosen, recipe) if fuse else {}
    _warn_of_mistakes(recipe, names, mlps, has_chosen=bool(chosen))

    for linear, name in chosen.items():
        linear.__class__ = nn.Linear
        linear._start_linear(recipe, name)
    for mlp, parts in mlps.items():
        FusedMlp.take_over(mlp, parts, recipe, names[mlp])
    setattr(model, RECIPE_ATTRIBUTE, recipe)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`. The parameters keep their values, and the scaling state is dropped."""
    modules = named_modules(model)
    if any(isinstance(each, nn.Layer) and each._is_fsdp_managed_module for each in modules):
        raise _C.Error("revert: the model is sharded; load its state dict into a plain model")
    for module in modules:
        vars(module).pop(RECIPE_ATTRIBUTE, None)
        if isinstance(module, FusedMlp):
            module._turn_into(module._plain_class)
        elif type(module) is nn.Linear:
            module._turn_into(torch.nn.Linear)
    return model


def _matching(argument: str, globs: str | Iterable[str], names: dict[Module, str]) -> set[Module]:
    """The modules that the globs name, with all that is inside them."""
    matching: set[Module] = set()
    for glob in [globs] if isinstance(globs, str) else globs:
        found = [module for module, name in names.items() if fnmatchcase(name, glob)]
        if not found:
            raise _C.Error(f"convert: {argument}: {glob!r} matches no module's whole name")
        matching.update(inner for module in found for inner in module.modules())
    return matching


def _usually_left_out(names: dict[Module, str]) -> set[Module]:
    """Heads and routers, which are sensitive to rounding, and adapters, which are too small."""
    tables = {id(each.weight) for each in names if isinstance(each, torch.nn.Embedding)}
    left_out: set[Module] = set()
    for module, name in names.items():
        if hasattr(module, "get_output_embeddings"):
            left_out.add(module.get_output_embeddings())
        if type(module) is torch.nn.Linear and (id(module.weight) in tables or name == "output"):
            left_out.add(module)
        children = dict(module.named_children())
        has_experts = any("expert" in part for part in children)
        for part, child in children.items():
            is_router = "router" in part or (has_experts and part.endswith("gate"))
            if is_router or part.startswith("lora_"):
                left_out.update(child.modules())
            elif part in _HEADS:
                left_out.add(child)
    return left_out


def _is_named_by(recipe: Recipe, name: str) -> bool:
    """Whether an override is meant for this layer, and not just for all in its block."""
    last = name.rpartition(".")[2]
    return any(each.rpartition(".")[2].strip("*") == last for each in recipe._patterns_for(name))


def _fusable_mlps(
    names: dict[Module, str], chosen: dict[Module, str], recipe: Recipe
) -> dict[Module, GatedMlp]:
    mlps = {}
    for module, name in names.items():
        if sum(child in chosen for child in module.children()) != 3:
            continue
        # FSDP2 has given a sharded module a class of its own, which must stay the last.
        if "forward" in vars(module) or hasattr(module, "_get_fsdp_state"):
            continue
        parts = recognize(module)
        if parts is None:
            continue
        gate, up = module.get_submodule(parts.gate), module.get_submodule(parts.up)
        alike = gate.weight.shape == up.weight.shape and (gate.bias is None) == (up.bias is None)
        # An override that names gate or up, and not their fusion, is meant for them apart.
        fused = recipe._patterns_for(joined(name or "fusedmlp", GATE_UP))
        own = [recipe._patterns_for(chosen[linear]) for linear in (gate, up)]
        if alike and own[0] == own[1] and own[0] <= fused and (name or not _has_overrides(recipe)):
            mlps[module] = parts
    return mlps


def _has_overrides(recipe: Recipe) -> bool:
    return bool(set(recipe._core.unmatched_overrides([])) - {"head"})


def _refuse_replaced_forward(linear: Module, name: str) -> None:
    if "forward" in vars(linear):
        raise _C.Error(
            f"convert: {name!r} has had its forward replaced, as by a device_map, and would stay "
            "out of FP8; convert the model before that, or exclude the layer"
        )


def _warn_of_mistakes(
    recipe: Recipe, names: dict[Module, str], mlps: dict[Module, GatedMlp], has_chosen: bool
) -> None:
    layers = [name for module, name in names.items() if isinstance(module, torch.nn.Linear)]
    layers += [joined(names[mlp], GATE_UP) for mlp in mlps]
    has_layers = any(isinstance(module, nn.Layer) for module in names)
    if has_layers:  # the recipe may also be that of amaxis's own modules
        return
    # The shipped recipes name the C++ trainer's head.
    for pattern in sorted(set(recipe._core.unmatched_overrides(layers)) - {"head"}):
        warnings.warn(f"amaxis: the override {pattern!r} matches no Linear", stacklevel=3)
    if not has_chosen and recipe.resolve("any layer")["scaling"] != "none":
        warnings.warn("amaxis: convert found no torch.nn.Linear to put in FP8", stacklevel=3)
