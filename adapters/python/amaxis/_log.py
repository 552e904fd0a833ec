"""The log that `amaxis report` and `amaxis advise` read."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import _C
from ._ranks import Ranks
from ._recipe import Recipe


class LossTap:
    """A model's forward hook, which adds up a step's losses and tokens on the device."""

    def __init__(self, device: torch.device) -> None:
        # The sum of the losses, their number, how many of them are means, and the tokens.
        self.totals = torch.zeros(4, device=device)

    def __call__(self, model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if not (model.training and torch.is_grad_enabled()):
            return
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor) and loss.dim() == 0:
            self.totals[0].add_(loss.detach())
            self.totals[1].add_(1)
            # Given the number of a step's targets, transformers returns shares of its loss.
            if kwargs.get("num_items_in_batch") is None:
                self.totals[2].add_(1)
        tokens = kwargs.get("input_ids", args[0] if args else None)
        if isinstance(tokens, Tensor) and not tokens.is_floating_point():
            self.totals[3].add_(tokens.numel())


class Log:
    """All ranks make its calls, and the first writes."""

    def __init__(self, path: Path, recipe: Recipe, ranks: Ranks) -> None:
        if ranks.rank == 0:
            path.open("a").close()  # refuses a bad path now, and not after the first step
        self.tap = LossTap(ranks.device)
        self.step: int | None = None
        self._path = path
        self._recipe = recipe
        self._ranks = ranks
        self._file: _C.Log | None = None
        self._step_began = time.perf_counter()

    def start_after(self, step: int) -> None:
        """The file keeps its lines up to that step."""
        self.step = step
        if self._ranks.rank == 0:
            self._file = _C.Log(self._path, self._recipe._core, step or None)

    def add_step(
        self, hooks: _C.Hooks, loss: Tensor | float | None, norm: float, skipped: bool
    ) -> None:
        assert self.step is not None
        self.step += 1
        totals = self.tap.totals
        if loss is not None:
            totals[0] = loss.detach() if isinstance(loss, Tensor) else loss
            totals[1:3] = 1
        self._ranks.all_reduce(totals, takes_max=False)
        total, losses, means, tokens = totals.tolist()
        totals.zero_()
        began, self._step_began = self._step_began, time.perf_counter()
        if self._file is not None:
            mean = total / max(means, 1) if losses else None
            rate = tokens / (self._step_began - began) if tokens else None
            self._file.add_step(hooks, self.step, mean, rate, norm, skipped)

    def add_validation_loss(self, loss: float) -> None:
        if self._file is not None:
            self._file.add_validation_loss(loss)
