"""What happens around an optimizer's step."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import _C
from ._convert import RECIPE_ATTRIBUTE
from ._fp8_gather import Fp8Gather, refuse_earlier_gather
from ._fused_mlp import FusedMlp
from ._layer import Layer, device_that_runs
from ._log import Log
from ._names import named_modules
from ._ranks import Ranks


class StepResult(NamedTuple):
    #: Of the gradients on all ranks, before clipping.
    norm: float
    #: A gradient was not finite, so the optimizer changed nothing.
    skipped: bool


class StepHooks:
    """Checks and clips a step's gradients, and advances the scales.

    Make the hooks once the model is on its device and sharded. All ranks of `group`, by default the
    world, make them and their calls together. Under FSDP2, weights with one scale are gathered in
    FP8 unless `fp8_gather` is False.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        group: torch.distributed.ProcessGroup | None = None,
        *,
        fp8_gather: bool = True,
    ) -> None:
        names = named_modules(model)
        self._model = model
        self._layers = [module for module in names if isinstance(module, Layer)]
        recipes = [vars(each)[RECIPE_ATTRIBUTE] for each in names if RECIPE_ATTRIBUTE in vars(each)]
        recipes += [layer.recipe for layer in self._layers]
        if not recipes:
            raise _C.Error("StepHooks: the model has no amaxis module; call amaxis.convert first")
        if not fp8_gather:
            refuse_earlier_gather(model)
        self._recipe = recipes[0]
        self._ranks = Ranks(group)
        self._log: Log | None = None
        self._health_every = 0
        self._verdict: StepResult | None = None
        self._attached: list[Any] = []
        self._is_stepping = False
        self._has_stepped = False
        self._misses_sharding = fp8_gather and not self._is_sharded()

        _name_apart({layer: names[layer] for layer in self._layers})
        self._mlps = [layer for layer in self._layers if isinstance(layer, FusedMlp)]
        for mlp in self._mlps:
            mlp._make_neighbours()
        self._make_core()
        self._gather = Fp8Gather(model, self._members if fp8_gather else [], self._ranks)

    def step(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        clip: float | None = None,
        *,
        loss: Tensor | float | None = None,
    ) -> StepResult:
        """Takes the place of `optimizer.step()`, or of several. It waits for the gradients.

        `clip` is the largest gradient norm allowed. `loss` is for the log of a model that does not
        return its own.
        """
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        result = self.before_step(_parameters_of(optimizers), clip)
        self._is_stepping = True
        try:
            for each in [] if result.skipped else optimizers:
                each.step()
        finally:
            self._is_stepping = False
        self.after_step(loss=loss)
        return result

    def before_step(self, parameters: Iterable[Tensor], clip: float | None = None) -> StepResult:
        """The first half of `step`. Do not step the optimizer if the result says `skipped`."""
        self._follow_model()
        gradients, copies = self._ranks.local_gradients(parameters)
        self._verdict = StepResult(*self._core.before_step(gradients, copies, clip or 0.0))
        return self._verdict

    def after_step(self, *, loss: Tensor | float | None = None) -> None:
        """The second half, for each step, skipped ones too. Without a log it does not wait."""
        self._follow_model()
        if not self._has_stepped:
            self._has_stepped = True
            self._warn_of_mistakes()
        if self._log is not None and self._log.step is None:
            self._start_log(self._log)
        if self._log is not None and self._verdict is None:  # for the log's norm
            self.before_step(self._model.parameters())
        verdict, self._verdict = self._verdict, None
        self._core.after_step()
        if self._log is not None and verdict is not None:
            self._log.add_step(self._core, loss, *verdict)

    def attach(self, optimizer: Optimizer, clip: float | None = None) -> StepHooks:
        """Makes each `optimizer.step()` do all that `step` does."""
        if self._attached:
            raise _C.Error(
                "attach: the hooks have an optimizer already, and must run once for each step; "
                "call hooks.step with a list of optimizers"
            )
        while isinstance(
            getattr(optimizer, "optimizer", None), Optimizer
        ):  # as accelerate wraps it
            optimizer = optimizer.optimizer
        hidden: dict[Tensor, Tensor] = {}

        def before(optimizer: Optimizer, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
            # A closure computes the gradients only within the step.
            if self._is_stepping or any(map(callable, [*args[1:], *kwargs.values()])):
                return
            parameters = _parameters_of([optimizer])
            # A GradScaler leaves it to a fused optimizer to divide the gradients by this.
            grad_scale = getattr(optimizer, "grad_scale", None)
            scale = 1.0 if grad_scale is None else float(grad_scale)
            norm, skipped = self.before_step(parameters, clip and clip * scale)
            self._verdict = StepResult(norm / scale, skipped)
            if skipped:
                # A hook cannot call the step off, but an optimizer passes over absent gradients.
                hidden.update((each, each.grad) for each in parameters if each.grad is not None)
                for parameter in hidden:
                    parameter.grad = None

        def after(optimizer: Optimizer, *_: Any) -> None:
            while hidden:
                parameter, gradient = hidden.popitem()
                parameter.grad = gradient
            # torch.distributed.checkpoint takes such a step, only to make the optimizer's state.
            is_idle = self._verdict == (0, False) and not any(
                group.get("lr") for group in optimizer.param_groups
            )
            if not self._is_stepping and not is_idle:
                self.after_step()

        self._attached = [
            optimizer.register_step_pre_hook(before),
            optimizer.register_step_post_hook(after),
        ]
        return self

    def detach(self) -> None:
        """Undoes `attach`."""
        while self._attached:
            self._attached.pop().remove()

    def log_to(
        self, path: str | os.PathLike[str], health_every: int = 0, *, step: int | None = None
    ) -> None:
        """Logs each step from now on, and the health of every layer at each `health_every`th.

        A resumed run goes on in the file after `step`, which by default is the scaling state's.
        """
        if self._log is not None:
            raise _C.Error("log_to: the hooks have a log already")
        self._follow_model()
        log = Log(Path(path), self._recipe, self._ranks)
        if step is not None:
            log.start_after(step)
        self._health_every = health_every
        self._measure_health()
        self._log = log
        self._model.register_forward_hook(log.tap, with_kwargs=True)

    def log_validation_loss(self, loss: Tensor | float) -> None:
        """Ends the log with the run's result."""
        if self._log is None or self._log.step is None:
            raise _C.Error("log_validation_loss: no step has been logged; call log_to first")
        self._log.add_validation_loss(float(loss))

    def _start_log(self, log: Log) -> None:
        """Not before the first step, as a checkpoint may be loaded until then."""
        log.start_after(self._steps_done())
        if log.step != self._health_began_after:
            self._measure_health()

    def _is_sharded(self) -> bool:
        return any(layer._is_fsdp_managed_module for layer in self._layers)

    def _warn_of_mistakes(self) -> None:
        if self._members and not any(layer.training for layer in self._members):
            message = "the model is in eval mode, in which no scale follows it; call model.train()"
            warnings.warn(f"amaxis: {message}", stacklevel=4)
        if self._misses_sharding and self._is_sharded():
            message = (
                "the hooks were made before the model was sharded, so it is not gathered in FP8"
            )
            warnings.warn(f"amaxis: {message}", stacklevel=4)

    def _steps_done(self) -> int:
        states = (state for layer in self._members for state in layer.scaling_state().values())
        return max((state.step for state in states), default=0)

    def _measure_health(self) -> None:
        self._health_began_after = self._steps_done()
        self._core.measure_health(self._health_every if self._ranks.rank == 0 else 0)
        self._gather.cast_all()  # gathered weights are measured as they are cast

    def _situation(self) -> tuple[Any, ...]:
        """The core's layers and its device follow from this."""
        device = next(map(device_that_runs, self._model.parameters()), torch.device("cpu"))
        cores = [vars(layer).get("_core") for layer in self._layers]
        if None in cores:
            raise _C.Error("StepHooks: the model was reverted; make new hooks")
        return device, cores, [mlp._is_fused() for mlp in self._mlps]

    def _make_core(self) -> None:
        situation = self._situation()
        idle: set[torch.nn.Module] = set()
        for mlp in self._mlps:
            idle.update(mlp._linears() if mlp._is_fused() else [mlp])
        members = [layer for layer in self._layers if layer not in idle]
        devices = {layer._layout()[1] for layer in members} or {situation[0]}
        if len(devices) > 1:
            raise _C.Error(
                f"StepHooks: the layers are on several devices: {sorted(map(str, devices))}"
            )
        self._ranks.device = devices.pop()
        all_reduce = self._ranks.all_reduce if self._ranks.size > 1 else None
        cores = [layer._prepared_core() for layer in members]
        self._core = _C.Hooks(cores, self._ranks.device, all_reduce)
        self._members, self._made_for = members, situation

    def _follow_model(self) -> None:
        if self._situation() == self._made_for:
            return
        self._make_core()
        if self._log is not None:
            self._log.tap.totals = self._log.tap.totals.to(self._ranks.device)
            self._measure_health()


def _parameters_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [parameter for group in groups for parameter in group["params"]]


def _name_apart(places: dict[Layer, str]) -> None:
    """Gives a layer without a name, or with that of another, its qualified name in the model."""
    uses = Counter(layer.layer_name for layer in places)
    for layer, place in places.items():
        name = layer.layer_name
        if not place or place == name or (name is not None and uses[name] == 1):
            continue
        before = [state.settings for state in layer.scaling_state().values()]
        layer._replace_core(place, layer.get_extra_state())
        if name is not None and before != [
            each.settings for each in layer.scaling_state().values()
        ]:
            layer._replace_core(name, layer.get_extra_state())
            raise _C.Error(
                f"StepHooks: several layers are called {name!r}, and the recipe gives {place!r} "
                "other settings; convert the whole model in one call, or name the layers apart"
            )
