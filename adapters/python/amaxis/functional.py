"""The stateless operators, with autograd. Their shapes and options are those of the C++ library."""

from typing import Any, Literal

import torch
from torch import Tensor

from . import _C
from ._operator import Operator
from ._plans import PagedPlan, SequencePlan, handle_of

__all__ = [
    "attention",
    "cross_entropy",
    "gated_delta",
    "geglu",
    "glu",
    "paged_attention",
    "paged_mla",
    "rms_norm",
    "swiglu",
]

Causal = bool | Literal["top_left", "bottom_right"]

_SCORES = "int window, float? scale, float softcap, bool deterministic"
_LOSS = (
    "Tensor targets, Tensor? token_weights, float? scale, SymInt ignore_index, float softcap, "
    "float z_loss"
)


def _like_first(inputs: list[Tensor], *options: object) -> list[Tensor]:
    return [inputs[0].new_empty(inputs[0].shape)]


def _like_loss(inputs: list[Tensor], *options: object) -> list[Tensor]:
    return [inputs[0].new_empty((), dtype=torch.float32)]


def _like_attended(inputs: list[Tensor], *options: object) -> list[Tensor]:
    q, _, values = inputs[:3]
    return [q.new_empty((*q.shape[:-1], values.size(-1)))]


def _like_delta(inputs: list[Tensor], sequences: int, *options: object) -> list[Tensor]:
    _, k, v = inputs[:3]
    state = v.new_empty((sequences, v.size(-2), k.size(-1), v.size(-1)), dtype=torch.float32)
    return [v.new_empty(v.shape), state]


def _run_delta(inputs: list[Tensor], sequences: int, *options: Any) -> list[Tensor]:
    return _C.gated_delta(inputs, *options)


def _attention_operator(name: str, options: str, run: Any, autocasts: int) -> Operator:
    return Operator(
        name,
        f"{options}, {_SCORES}",
        run,
        _like_attended,
        autocasts=autocasts,
        rereads=slice(None),
        rereads_result=True,
    )


_attention = _attention_operator(
    "attention", "Tensor? plan, Tensor? key_plan, str causal", _C.attention, 3
)
_paged = _attention_operator("paged_attention", "Tensor plan, bool causal", _C.paged_attention, 3)
_paged_mla = _attention_operator("paged_mla", "Tensor plan, bool causal", _C.paged_attention, 4)
_gated_delta = Operator(
    "gated_delta",
    "SymInt sequences, Tensor? plan, float? scale",
    _run_delta,
    _like_delta,
    autocasts=3,
    rereads=slice(None),
)
_rms_norm = Operator("rms_norm", "float epsilon", _C.rms_norm, _like_first, rereads=slice(None))
_gated = Operator("gated", "str function", _C.gated, _like_first, autocasts=2, rereads=slice(None))
_cross_entropy = Operator("cross_entropy", _LOSS, _C.cross_entropy, _like_loss)


def _scores(
    window: int | None, scale: float | None, softcap: float | None
) -> tuple[int, float | None, float, bool]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return -1 if window is None else window, scale, softcap or 0.0, deterministic


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: Causal = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    plan: SequencePlan | None = None,
    key_plan: SequencePlan | None = None,
) -> Tensor:
    """Softmax attention on [batch, length, heads, size], or with a plan on [tokens, heads, size].

    `causal=True` aligns the last query with the last key. A query then sees `window` keys before
    its own. `sinks` is [heads].
    """
    mask = causal if isinstance(causal, str) else "bottom_right" if causal else "none"
    plans = handle_of(plan), handle_of(key_plan)
    return _attention([q, k, v, sinks], *plans, mask, *_scores(window, scale, softcap))[0]


def paged_attention(
    plan: PagedPlan,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """From q [queries, heads, size] over caches of [pages, page size, key heads, size]."""
    inputs = [q, k_cache, v_cache, sinks]
    return _paged(inputs, plan._handle, causal, *_scores(window, scale, softcap))[0]


def paged_mla(
    plan: PagedPlan,
    q: Tensor,
    q_pos: Tensor,
    latent: Tensor,
    k_pos: Tensor,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The same with the score `q · latent + q_pos · k_pos`, and the latent as the value."""
    inputs = [q, q_pos, latent, k_pos, sinks]
    return _paged_mla(inputs, plan._handle, causal, *_scores(window, scale, softcap))[0]


def gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    scale: float | None = None,
    plan: SequencePlan | None = None,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule's output and final state. `g` is the log of the decay."""
    sequences = v.size(0) if plan is None else plan.sequences
    inputs = [q, k, v, g.float(), beta.float(), initial_state]
    out, state = _gated_delta(inputs, sequences, handle_of(plan), scale)
    return out, state


def rms_norm(x: Tensor, weight: Tensor, epsilon: float = 1e-6) -> Tensor:
    return _rms_norm([x, weight], epsilon)[0]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return _gated([gate, up], "silu")[0]


def glu(gate: Tensor, up: Tensor) -> Tensor:
    """`sigmoid(gate) * up`."""
    return _gated([gate, up], "sigmoid")[0]


def geglu(gate: Tensor, up: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`gelu(gate) * up`."""
    return _gated([gate, up], "gelu" if approximate == "none" else f"gelu_{approximate}")[0]


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    scale: float | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    token_weights: Tensor | None = None,
) -> Tensor:
    """The mean loss of `logits` [..., vocabulary], or with a `scale` that times the sum."""
    options = token_weights, scale, ignore_index, softcap or 0.0, z_loss
    return _cross_entropy([logits], targets, *options)[0]
