"""Registers `attn_implementation="amaxis"` with transformers."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface

from . import _C, functional
from ._masks import packing_of
from ._operator import TAGS, fake_handle

# A model gives one mask to all its layers, and reading it waits for the device.
_known_masks = WeakIdKeyDictionary()


def _find_visibility(mask: Tensor, batch: int) -> Tensor:
    identity = batch, None if mask.is_inference() else mask._version
    known = _known_masks.get(mask)
    if known is None or known[0] != identity:
        known = _known_masks[mask] = identity, _new_visibility(mask, batch)
    return known[1]


def _new_visibility(mask: Tensor, batch: int) -> Tensor:
    query_offsets, key_offsets, causal, window = packing_of(mask, batch)
    plans = [_C.sequence_plan(offsets, mask.device) for offsets in (query_offsets, key_offsets)]
    return _C.visibility(plans[0], plans[1], causal, window)


# A compiled graph refills a mask's memory unseen, and itself merges the layers' equal calls.
_traced_visibility = torch.library.custom_op(
    "amaxis::visibility", _new_visibility, mutates_args=(), tags=TAGS
)
_traced_visibility.register_fake(lambda mask, batch: fake_handle())


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [batch, heads, length, size] to [batch, length, heads, size]."""
    if dropout or others.get("position_bias") is not None or others.get("head_mask") is not None:
        raise _C.Error(
            "attention: there is no dropout, position bias or head mask; set attention_dropout to "
            '0, or use attn_implementation="sdpa"'
        )
    q, k, v = (each.transpose(1, 2) for each in (query, key, value))
    if attention_mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        # As for sdpa, whose masks these are: one query comes after all the keys.
        causal: functional.Causal = "top_left" if is_causal and q.size(1) > 1 else False
        out = functional.attention(
            q, k, v, causal=causal, scale=scaling, softcap=softcap, sinks=s_aux
        )
        return out, None

    batch, length = q.shape[:2]
    if attention_mask.shape[-2:] != (length, k.size(1)):
        attention_mask = attention_mask[..., : k.size(1)].expand(-1, -1, length, -1)
    find = _traced_visibility if torch.compiler.is_compiling() else _find_visibility
    packed = [q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), s_aux]
    scores = functional._scores(None, scaling, softcap)
    (out,) = functional._attention(packed, find(attention_mask, batch), None, "none", *scores)
    return out.unflatten(0, (batch, length)), None


AttentionInterface.register("amaxis", attend)
AttentionMaskInterface.register("amaxis", AttentionMaskInterface()["sdpa"])
