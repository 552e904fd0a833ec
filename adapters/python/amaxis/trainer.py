"""The step hooks, for transformers' Trainer."""

import os
from typing import Any

from transformers import TrainerCallback

from ._hooks import StepHooks

__all__ = ["StepHooksCallback"]


class StepHooksCallback(TrainerCallback):
    """Attaches `StepHooks` to the Trainer's optimizer. The arguments are those of `log_to`."""

    def __init__(self, log: str | os.PathLike[str] | None = None, health_every: int = 0) -> None:
        self.hooks: StepHooks | None = None
        self._log = log
        self._health_every = health_every

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.on_train_end(args, state, control)  # of a run that was interrupted
        self.hooks = StepHooks(parts["model"]).attach(parts["optimizer"])
        if self._log is not None:
            self.hooks.log_to(self._log, self._health_every, step=state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self.hooks is not None:
            self.hooks.detach()
