"""A batch's structure, validated once and kept on the device for all layers to share."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from . import _C

Integers: TypeAlias = Sequence[int] | Tensor
Device: TypeAlias = torch.device | str


def _as_list(values: Integers) -> list[int]:
    return list(values.tolist() if isinstance(values, Tensor) else values)


class SequencePlan:
    """How packed tokens divide: sequence `s` is tokens `offsets[s]` up to `offsets[s + 1]`."""

    def __init__(self, offsets: Integers, device: Device) -> None:
        starts = _as_list(offsets)
        self._handle = _C.sequence_plan(starts, torch.device(device))
        self.sequences = len(starts) - 1


class PagedPlan:
    """Which pages each sequence has, and where each query stands. See docs/paged.md."""

    def __init__(
        self,
        page_table: Sequence[Sequence[int]] | Tensor,
        lengths: Integers,
        query_sequence: Integers,
        query_position: Integers,
        *,
        pages: int,
        page_size: int,
        device: Device,
    ) -> None:
        table = torch.as_tensor(page_table)  # [sequences, pages of the longest]
        self._handle = _C.paged_plan(
            pages,
            page_size,
            _as_list(table.flatten()),
            table.size(-1),
            _as_list(lengths),
            _as_list(query_sequence),
            _as_list(query_position),
            torch.device(device),
        )


def handle_of(plan: SequencePlan | None) -> Tensor | None:
    return None if plan is None else plan._handle
