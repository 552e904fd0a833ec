"""The ranks of a torch.distributed group, as the hooks need them."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from . import _C


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        """Without a group, they are the world, or this process alone."""
        is_distributed = group is not None or dist.is_initialized()
        self.size = dist.get_world_size(group) if is_distributed else 1
        self.rank = dist.get_rank(group) if is_distributed else 0
        if self.rank < 0:
            raise _C.Error("StepHooks: group: this rank is not in it")
        self._group = group
        #: Where the collectives run. NCCL cannot reduce the norm of offloaded gradients in place.
        self.device = torch.device("cpu")

    def all_reduce(self, values: Tensor, takes_max: bool) -> None:
        if self.size > 1:
            operation = dist.ReduceOp.MAX if takes_max else dist.ReduceOp.SUM
            staged = values.to(self.device)
            dist.all_reduce(staged, operation, self._group)
            if staged is not values:
                values.copy_(staged)

    @torch.no_grad()
    def local_gradients(self, parameters: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """This rank's parts of the gradients, and those of them that another rank's norm counts."""
        gradients, counted_elsewhere = [], []
        for parameter in dict.fromkeys(parameters):
            gradient = parameter.grad
            if gradient is None:
                continue
            is_a_copy = self.rank != 0
            if isinstance(gradient, DTensor):
                is_a_copy = self._is_a_copy(gradient)
                gradient = gradient.to_local()
            if gradient.numel() > 0:
                gradients.append(gradient)
                if is_a_copy:
                    counted_elsewhere.append(gradient)
        return gradients, counted_elsewhere

    def _is_a_copy(self, gradient: DTensor) -> bool:
        mesh, placements = gradient.device_mesh, gradient.placements
        if mesh.size() != self.size:
            raise _C.Error(
                f"step: a gradient is spread over {mesh.size()} ranks, but the hooks' group has "
                f"{self.size}; give StepHooks the group of all ranks that share the model"
            )
        if any(placement.is_partial() for placement in placements):
            raise _C.Error("step: a gradient is a partial sum; reduce it first")
        places = zip(placements, mesh.get_coordinate(), strict=True)
        return any(placement.is_replicate() and index != 0 for placement, index in places)
