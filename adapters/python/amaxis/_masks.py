"""Finds the packed sequences that a dense attention mask describes.

The batch's rows are laid end to end, and cut into sequences where a query stops seeing the keys of
the one before it. Padding becomes sequences without keys or without queries. No tensor is copied.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _C


class Packing(NamedTuple):
    query_offsets: list[int]
    key_offsets: list[int]
    causal: str
    window: int


def packing_of(mask: Tensor, batch: int) -> Packing:
    """`mask` is [batch or 1, 1, queries, keys]: booleans, or floats to add to the scores."""
    if mask.dim() != 4 or mask.size(1) != 1:
        raise _C.Error(f"attention: expected one mask for all heads, got shape {list(mask.shape)}")
    sees = _as_booleans(mask[:, 0])
    keys = sees.size(-1)
    as_bytes = sees.to(torch.uint8)
    spans = [as_bytes.argmax(-1), keys - as_bytes.flip(-1).argmax(-1), sees.sum(-1)]
    begin, end, count = torch.stack(spans).cpu().expand(3, batch, -1)  # each [batch, queries]
    if ((count == 0) | (count == end - begin)).all():
        packing = _as_blocks(begin, end, count > 0, keys) or _as_causal(begin, end, count > 0, keys)
        if packing is not None:
            return packing
    raise _C.Error(
        "attention: the mask is not made of causal or full sequences with padding at their ends; "
        'use attn_implementation="sdpa" for it'
    )


def _as_booleans(mask: Tensor) -> Tensor:
    if not mask.is_floating_point():
        return mask.bool()
    sees = mask == 0
    if not (sees | (mask <= -1e4)).all():
        raise _C.Error('attention: the mask adds a bias to scores; use attn_implementation="sdpa"')
    return sees


def _as_blocks(begin: Tensor, end: Tensor, is_real: Tensor, keys: int) -> Packing | None:
    """All of a sequence's queries see all of its keys."""
    starts = _first_of_runs(is_real) | (begin != begin.roll(1, 1)) | (end != end.roll(1, 1))
    offsets = _offsets(starts & is_real, is_real, begin, end, keys)
    return offsets and Packing(*offsets, "none", -1)


def _as_causal(begin: Tensor, end: Tensor, sees_any: Tensor, keys: int) -> Packing | None:
    """Each query sees up to its own key. One that does not see that is padding."""
    queries = torch.arange(begin.size(1))
    own_end = queries + (end - queries)[sees_any].max()
    if own_end[-1] > keys:  # queries see ahead, as in a window to both sides
        return None
    is_real = sees_any & (end == own_end)
    # Padding may see the last real key before it. Any other short sight is another kind of mask.
    last_real_end = (end * is_real).cummax(1).values
    if (sees_any & ~is_real & (end != last_real_end)).any():
        return None
    starts = is_real & (_first_of_runs(is_real) | (begin == end - 1))
    sequence_begin = (begin * starts).cummax(1).values
    widest = int((end - begin)[is_real].max())
    if (is_real & (begin != torch.maximum(sequence_begin, end - widest))).any():
        return None
    window = widest - 1 if (is_real & (begin != sequence_begin)).any() else -1
    offsets = _offsets(starts, is_real, begin, end, keys)
    return offsets and Packing(*offsets, "bottom_right", window)


def _first_of_runs(is_real: Tensor) -> Tensor:
    follows_real = is_real.roll(1, 1)
    follows_real[:, 0] = False
    return is_real & ~follows_real


def _offsets(
    starts: Tensor, is_real: Tensor, begin: Tensor, end: Tensor, keys: int
) -> tuple[list[int], list[int]] | None:
    """None if two sequences would share keys."""
    row_keys = keys * torch.arange(len(starts)).unsqueeze(1)
    stops = is_real & (starts | ~is_real).roll(-1, 1)
    stops[:, -1] = is_real[:, -1]
    key_begins, key_ends = (begin + row_keys)[starts], (end + row_keys)[stops]
    if (key_begins[1:] < key_ends[:-1]).any():
        return None
    firsts, lasts = starts.flatten().nonzero()[:, 0], stops.flatten().nonzero()[:, 0]
    sequences = torch.stack([firsts, key_begins, lasts + 1, key_ends], 1).tolist()
    sequences.append([starts.numel(), keys * len(starts)] * 2)

    cuts = [(0, 0)]
    for first_query, first_key, query_end, key_end in sequences:
        unseen_keys = (cuts[-1][0], first_key)
        for cut in unseen_keys, (first_query, first_key), (query_end, key_end):
            if cut != cuts[-1]:
                cuts.append(cut)
    return [query for query, _ in cuts], [key for _, key in cuts]
