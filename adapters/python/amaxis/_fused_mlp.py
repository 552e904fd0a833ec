"""A model's own MLP module, run as one amaxis Mlp on the parameters of its three Linears."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._layer import STATE_KEY, Layer, Place
from ._operator import with_own_storage
from ._recipe import Recipe
from ._recognize import GatedMlp

#: Gate and up become one projection with one scale, which recipes and logs know by this name.
GATE_UP = "gate_up_proj"


class FusedMlp(Layer):
    """Mixed into the module's class. Its children keep their parameters, and are not called."""

    _OWN_ATTRIBUTES = (*Layer._OWN_ATTRIBUTES, "_parts", "_child_types")
    _plain_class: type[torch.nn.Module]

    @staticmethod
    def take_over(module: torch.nn.Module, parts: GatedMlp, recipe: Recipe, name: str) -> None:
        """The three children are amaxis Linears by now."""
        module.__class__ = _fused_class(type(module))
        module._parts = (parts.gate, parts.up, parts.down)
        module._child_types = tuple(map(type, module._modules.values()))
        options = {
            "outputs": module.get_submodule(parts.down).weight.size(0),
            "gate": parts.function,
            "gate_up": f".{GATE_UP}",
            "down": f".{parts.down}",
        }
        module._start("FusedMlp", recipe, name, options)
        module._layout()
        module._make_neighbours()

    def _is_fused(self) -> bool:
        """False while a child has hooks or a stand-in, such as LoRA's. The children then run."""
        if len(self._modules) != len(self._child_types):
            return False
        for child, child_type in zip(self._modules.values(), self._child_types):  # noqa: B905
            if type(child) is not child_type or child._forward_hooks or child._forward_pre_hooks:
                return False
            if child._backward_hooks or child._backward_pre_hooks or "forward" in child.__dict__:
                return False
        return True

    def _linears(self) -> list[torch.nn.Module]:
        return [self._modules[part] for part in self._parts]

    def _weights(self) -> list[Tensor | None]:
        gate, up, down = self._linears()
        return [gate.weight, up.weight, down.weight, None, gate.bias, up.bias, down.bias]

    def _layout(self) -> tuple[list[list[int] | None], torch.device]:
        # A stand-in for a child need not have its attributes, but its state is still saved.
        if self._is_fused() or not hasattr(self, "_last_layout"):
            self._last_layout = super()._layout()
        return self._last_layout

    def _gatherable(self) -> list[list[Place]]:
        gate, up, down = self._linears()
        return [[(gate, "weight"), (up, "weight")], [(down, "weight")]]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_fused():
            return super().forward(*args, **kwargs)
        (x,) = (*args, *kwargs.values())
        return self._run(x, self._modules[self._parts[2]].out_features)

    def _make_neighbours(self) -> None:
        """Puts up right after gate in memory. Otherwise the core joins them in a copy."""
        if not self._is_fused():
            return
        gate, up, _ = self._linears()
        for upper, lower in (gate.weight, up.weight), (gate.bias, up.bias):
            if _can_move(upper) and _can_move(lower) and _should_join(upper, lower):
                with torch.inference_mode(upper.is_inference()):
                    halves = torch.stack([upper.detach(), lower.detach()]).unbind()
                    # Checkpoint writers drop or refuse tensors that share a storage.
                    upper.data, lower.data = map(with_own_storage, halves)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._make_neighbours()
        return self

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        # If shards are loaded in turn, weights that came after their state would reset it.
        entries = super().state_dict(*args, prefix=prefix, **kwargs)
        if prefix + STATE_KEY in entries:
            entries[prefix + STATE_KEY] = entries.pop(prefix + STATE_KEY)
        return entries

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_fused, (self._plain_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_neighbours()

    def _turn_into(self, plain: type[torch.nn.Module]) -> None:
        del self._last_layout
        super()._turn_into(plain)


_fused_classes: dict[type, type[FusedMlp]] = {}


def _fused_class(plain: type[torch.nn.Module]) -> type[FusedMlp]:
    if plain not in _fused_classes:
        name = f"Fused{plain.__name__}"
        _fused_classes[plain] = type(name, (FusedMlp, plain), {"_plain_class": plain})
    return _fused_classes[plain]


def _new_fused(plain: type[torch.nn.Module]) -> FusedMlp:
    return object.__new__(_fused_class(plain))


def _can_move(parameter: Tensor | None) -> bool:
    if parameter is None or type(parameter) is not torch.nn.Parameter:
        return False
    return bool(parameter.is_cuda or (parameter.is_cpu and not parameter.is_shared()))


def _should_join(upper: Tensor, lower: Tensor) -> bool:
    alike = (upper.shape, upper.dtype, upper.device) == (lower.shape, lower.dtype, lower.device)
    return alike and upper is not lower and lower.data_ptr() != upper.data_ptr() + upper.nbytes
