# The extension, from adapters/python/binding. A "handle" is a tensor that stands for a C++ object.

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

_Inputs: TypeAlias = Sequence[Tensor | None]
_Shapes: TypeAlias = Sequence[Sequence[int] | None]

class Error(RuntimeError): ...

class Recipe:
    @staticmethod
    def load(path: Path, /) -> Recipe: ...
    @staticmethod
    def parse(text: str, origin: str, /) -> Recipe: ...
    def resolve(self, layer: str, /) -> str: ...
    def unmatched_overrides(self, layers: Sequence[str], /) -> list[str]: ...
    def warnings(self) -> list[str]: ...
    def to_json(self) -> str: ...

class Core:
    def __init__(
        self, kind: str, recipe: Recipe, name: str, options: Mapping[str, object], /
    ) -> None: ...
    @property
    def has_run(self) -> bool: ...
    def handle(self) -> Tensor: ...
    def take_parameters(self) -> list[tuple[str, Tensor] | None]: ...
    def prepare(self, shapes: _Shapes, device: torch.device, /) -> None: ...
    def release(self) -> None: ...
    def read_state(self) -> dict[str, tuple[str, int, list[float], list[bool]]]: ...
    def save_state(self) -> Tensor: ...
    def load_state(self, state: Tensor, /) -> None: ...
    def reset_state(self, shapes: _Shapes, device: torch.device, /) -> None: ...
    def has_cast_shard(self, projection: int, /) -> bool: ...
    def cast_shard(self, projection: int, rows: Tensor, amax: Tensor, codes: Tensor, /) -> None: ...
    def balance_loss(self) -> Tensor: ...
    def set_loss_scale(self, scale: float, /) -> None: ...
    def choice_bias(self) -> Tensor: ...
    def set_choice_bias(self, bias: Tensor, /) -> None: ...

class Hooks:
    def __init__(
        self,
        cores: Sequence[Core],
        device: torch.device,
        all_reduce: Callable[[Tensor, bool], None] | None,
        /,
    ) -> None: ...
    def before_step(
        self, gradients: Sequence[Tensor], counted_elsewhere: Sequence[Tensor], clip: float, /
    ) -> tuple[float, bool]: ...
    def after_step(self) -> None: ...
    def measure_health(self, every: int, /) -> None: ...

class Log:
    def __init__(self, path: Path, recipe: Recipe, resume_after: int | None, /) -> None: ...
    def add_step(
        self,
        hooks: Hooks,
        step: int,
        loss: float | None,
        tokens_per_second: float | None,
        gradient_norm: float,
        skipped: bool,
        /,
    ) -> None: ...
    def add_validation_loss(self, loss: float, /) -> None: ...

def describe(device: torch.device, /) -> str: ...
def note_optimizer_step() -> None: ...
def optimizer_steps() -> int: ...
def record(
    call: Callable[[], list[Tensor]],
    wanted: Sequence[bool],
    grad_mode: bool,
    again: Callable[[list[Tensor]], list[Tensor]],
    /,
) -> list[Tensor]: ...
def replay(
    tape: Tensor,
    again: Sequence[Tensor],
    upstream: Sequence[Tensor],
    types: Sequence[torch.dtype | None],
    /,
) -> list[Tensor | None]: ...
def export_model(
    folder: Path,
    weights: Mapping[str, Tensor],
    config: str,
    block_size: int,
    layers: Sequence[str],
    keep: Sequence[str],
    /,
) -> tuple[int, list[str], list[str]]: ...
def sequence_plan(offsets: Sequence[int], device: torch.device, /) -> Tensor: ...
def paged_plan(
    pages: int,
    page_size: int,
    page_table: Sequence[int],
    table_width: int,
    lengths: Sequence[int],
    query_sequence: Sequence[int],
    query_position: Sequence[int],
    device: torch.device,
    /,
) -> Tensor: ...
def visibility(queries: Tensor, keys: Tensor, causal: str, window: int, /) -> Tensor: ...
def layer(
    inputs: _Inputs,
    codes: _Inputs,
    core: Tensor,
    is_transient: bool,
    training: bool,
    structure: Tensor | None,
    /,
) -> list[Tensor]: ...
def linear_cross_entropy(
    inputs: _Inputs,
    core: Tensor,
    is_transient: bool,
    training: bool,
    targets: Tensor,
    token_weights: Tensor | None,
    scale: float | None,
    ignore_index: int,
    softcap: float,
    z_loss: float,
    /,
) -> list[Tensor]: ...
def attention(
    inputs: _Inputs,
    plan: Tensor | None,
    key_plan: Tensor | None,
    causal: str,
    window: int,
    scale: float | None,
    softcap: float,
    deterministic: bool,
    /,
) -> list[Tensor]: ...
def paged_attention(
    inputs: _Inputs,
    plan: Tensor,
    causal: bool,
    window: int,
    scale: float | None,
    softcap: float,
    deterministic: bool,
    /,
) -> list[Tensor]: ...
def gated_delta(inputs: _Inputs, plan: Tensor | None, scale: float | None, /) -> list[Tensor]: ...
def rms_norm(inputs: Sequence[Tensor], epsilon: float, /) -> list[Tensor]: ...
def gated(inputs: Sequence[Tensor], function: str, /) -> list[Tensor]: ...
def cross_entropy(
    inputs: Sequence[Tensor],
    targets: Tensor,
    token_weights: Tensor | None,
    scale: float | None,
    ignore_index: int,
    softcap: float,
    z_loss: float,
    /,
) -> list[Tensor]: ...
