"""What all of amaxis's modules share: a C++ core that borrows their parameters for each call."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _C
from ._gathered import GatheredWeight
from ._operator import Inputs, Operator
from ._recipe import Recipe, RecipeSource

STATE_KEY = "_extra_state"

#: A parameter, by its module and its name there.
Place = tuple[torch.nn.Module, str]


@dataclass(frozen=True)
class ScalingState:
    """One projection's state, or its first expert's. The dicts are by role: input, weight, grad."""

    settings: dict[str, Any]
    step: int
    scales: dict[str, float]
    primed: dict[str, bool]


def _by_role(values: list[Any]) -> dict[str, Any]:
    return dict(zip(("input", "weight", "grad"), values, strict=True))


def _run_layer(inputs: Inputs, outputs: int, *options: Any) -> list[Tensor]:
    return _C.layer(inputs, (), *options)


def _like_output(inputs: list[Tensor], outputs: int, *options: object) -> list[Tensor]:
    return [inputs[0].new_empty((*inputs[0].shape[:-1], outputs))]


_layer = Operator(
    "layer",
    "SymInt outputs, Tensor core, bool is_transient, bool training, Tensor? structure",
    _run_layer,
    _like_output,
    autocasts=1,
    rereads=slice(1, None),
)


def device_that_runs(parameter: Tensor) -> torch.device:
    """FSDP2 may keep a GPU's shard on the CPU. A layer on the meta device waits on the CPU."""
    mesh = getattr(parameter, "device_mesh", None)
    if mesh is not None and mesh.device_type == "cuda" and not parameter.is_cuda:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if parameter.is_meta else parameter.device


@cache
def _count_optimizer_steps() -> None:
    """From the first layer on, so that any layer can tell when its weights may have changed."""
    register_optimizer_step_post_hook(torch.compiler.disable(lambda *_: _C.note_optimizer_step()))


class Layer(torch.nn.Module):
    """A module with a scaling state. `name` selects the recipe's overrides."""

    #: FSDP sets this on the modules whose parameters it frees between calls.
    _is_fsdp_managed_module = False
    _OWN_ATTRIBUTES: tuple[str, ...] = (
        "recipe",
        "layer_name",
        "_kind",
        "_options",
        "_core",
        "_handle",
    )

    recipe: Recipe
    layer_name: str | None

    def _start(
        self, kind: str, recipe: RecipeSource, name: str | None, options: Mapping[str, object]
    ) -> None:
        self.recipe = Recipe(recipe)
        self.layer_name = name or None
        self._kind = kind
        self._options = dict(options)
        self._core = self._new_core(self.layer_name)
        self._handle = self._core.handle()

    def _new_core(self, name: str | None) -> _C.Core:
        _count_optimizer_steps()
        return _C.Core(self._kind, self.recipe._core, name or self._kind.lower(), self._options)

    def _replace_core(self, name: str | None, state: Tensor) -> None:
        with torch.random.fork_rng(devices=[]):
            self._core = self._new_core(name)
        self._core.take_parameters()
        self._handle = self._core.handle()
        self.layer_name = name
        self.set_extra_state(state)

    def _weights(self) -> list[Tensor | None]:
        """In the order in which the core takes them. The first is never None."""
        raise NotImplementedError

    def _gatherable(self) -> list[list[Place]]:
        """The parameters of each of the core's Linears, if it can take their codes instead."""
        return []

    def _run(self, x: Tensor, outputs: int, structure: Tensor | None = None) -> Tensor:
        weights = self._weights()
        is_transient = self._is_fsdp_managed_module
        options = self._handle, is_transient, self.training, structure
        if torch.compiler.is_compiling():
            return _layer([x, *weights], outputs, *options)[0]
        codes: Inputs = ()
        if is_transient:
            codes = [each.codes if isinstance(each, GatheredWeight) else None for each in weights]
        return _C.layer([x, *weights], codes, *options)[0]

    # ---- The scaling state ----

    def _layout(self) -> tuple[list[list[int] | None], torch.device]:
        weights = self._weights()
        shapes = [None if each is None else list(each.shape) for each in weights]
        return shapes, device_that_runs(next(each for each in weights if each is not None))

    def _prepared_core(self) -> _C.Core:
        """With its scaling state on the parameters' device, even if it has never run."""
        self._core.prepare(*self._layout())
        return self._core

    def scaling_state(self) -> dict[str, ScalingState]:
        """A copy, by the names of the layer's projections. It waits for the device."""
        return {
            name: ScalingState(json.loads(settings), step, _by_role(scales), _by_role(primed))
            for name, (settings, step, scales, primed) in self._prepared_core().read_state().items()
        }

    def get_extra_state(self) -> Tensor:
        return self._prepared_core().save_state()

    @property
    def _extra_state(self) -> Tensor:
        """For loaders that look each key of a state dict up as an attribute."""
        return self.get_extra_state()

    def set_extra_state(self, state: object) -> None:
        # torch.distributed.checkpoint puts a placeholder where a state dict has no entry.
        if isinstance(state, Tensor):
            self._prepared_core().load_state(state)
        else:
            self._core.reset_state(*self._layout())

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key = prefix + STATE_KEY
        reports = missing_keys, unexpected_keys, error_msgs
        try:
            super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *reports)
        except _C.Error as error:
            error_msgs.append(f'The scaling state "{key}" cannot be loaded: {error}')
        if key in state_dict:
            return
        if key in missing_keys:
            missing_keys.remove(key)
        # Weights that come without a state are not those that the present one has observed.
        if any(other.startswith(prefix) for other in state_dict):
            self.set_extra_state(None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._core.release()
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_core": self.get_extra_state()}
        del state["_handle"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._replace_core(self.layer_name, state["_core"])

    def _turn_into(self, plain: type[torch.nn.Module]) -> None:
        self._core.release()
        for attribute in self._OWN_ATTRIBUTES:
            delattr(self, attribute)
        self.__class__ = plain
