"""The adapter's calls as custom operators, for torch.compile.

Outside a compiled graph, a call goes straight to the adapter and its autograd node. Inside one, an
operator runs the same call, and also returns a *tape*: the handle of what its backward pass needs.
One more operator, `amaxis::backward`, runs any tape.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from . import _C

Inputs = Sequence[Tensor | None]

#: A replay would skip what the host decides in each call, and tapes hold memory that it cannot see.
TAGS = (torch.Tag.cudagraph_unsafe,)

_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def with_own_storage(tensor: Tensor) -> Tensor:
    """The same memory, in a storage object that no other tensor has and that it fills."""
    return from_dlpack(to_dlpack(tensor))


def _spread(values: Sequence[Any], places: Sequence[bool]) -> list[Any]:
    """The values at the places that are True, and None at the others."""
    remaining = iter(values)
    return [next(remaining) if is_taken else None for is_taken in places]


@torch.library.custom_op("amaxis::backward", mutates_args=(), tags=TAGS)
def _backward(
    upstream: list[Tensor],
    tape: Tensor,
    again: list[Tensor],
    wanted: list[bool],
    types: list[int],
    ranks: list[int],
    sizes: list[int],
) -> list[Tensor]:
    """The wanted gradients. The last three lists describe them, as a graph does not keep x."""
    dtypes = _spread([_FLOAT_TYPES[index] for index in types], wanted)
    gradients = [each for each in _C.replay(tape, again, upstream, dtypes) if each is not None]
    # An operator's results may share no storage, as those of a fused MLP's gate and up do.
    return [with_own_storage(each) if _is_part(each) else each for each in gradients]


def _is_part(tensor: Tensor) -> bool:
    return bool(tensor.untyped_storage().nbytes() > tensor.nbytes)


@_backward.register_fake
def _gradients_like(
    upstream: list[Tensor],
    tape: Tensor,
    again: list[Tensor],
    wanted: list[bool],
    types: list[int],
    ranks: list[int],
    sizes: list[int],
) -> list[Tensor]:
    remaining = iter(sizes)
    return [
        upstream[0].new_empty(list(islice(remaining, rank)), dtype=_FLOAT_TYPES[index])
        for rank, index in zip(ranks, types, strict=True)
    ]


class Operator:
    """`run(inputs, *options)`, whose `inputs` are the tensors that can get gradients.

    `options` is their part of the schema, and `results_like` takes `run`'s arguments and gives
    empty results. The first `autocasts` inputs follow autocast. The backward pass reads the inputs
    in `rereads` where they are, and with `rereads_result` the first result too.
    """

    def __init__(
        self,
        name: str,
        options: str,
        run: Callable[..., list[Tensor]],
        results_like: Callable[..., list[Tensor]],
        *,
        autocasts: int = 0,
        rereads: slice = slice(0),
        rereads_result: bool = False,
    ) -> None:
        self._run = run
        self._results_like = results_like
        self._autocasts = autocasts
        self._rereads = rereads
        self._rereads_result = rereads_result
        arguments = f"Tensor[] inputs, bool[] present, bool[] wanted, bool grad_mode, {options}"
        self._definition = torch.library.custom_op(
            f"amaxis::{name}",
            self._record,
            mutates_args=(),
            tags=TAGS,
            schema=f"({arguments}) -> Tensor[]",
        )
        self._definition.register_fake(self._fake)
        self._definition.register_autograd(self._differentiate, setup_context=self._save)
        self._overload = getattr(torch.ops.amaxis, name).default

    def __call__(self, inputs: Inputs, *options: object) -> list[Tensor]:
        if not torch.compiler.is_compiling():
            return self._run(inputs, *options)
        tensors = [each for each in inputs if each is not None]
        device = tensors[0].device.type
        if torch.is_autocast_enabled(device):
            for i in range(self._autocasts):
                tensors[i] = tensors[i].to(torch.get_autocast_dtype(device))
        grad_mode = torch.is_grad_enabled()
        present = [each is not None for each in inputs]
        wanted = [grad_mode and each is not None and each.requires_grad for each in inputs]
        return list(self._overload(tensors, present, wanted, grad_mode, *options)[:-1])

    def _again(self, inputs: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        return inputs[self._rereads] + (results[:1] if self._rereads_result else [])

    def _record(
        self,
        inputs: list[Tensor],
        present: list[bool],
        wanted: list[bool],
        grad_mode: bool,
        *options: object,
    ) -> list[Tensor]:
        return _C.record(
            lambda: self._run(_spread(inputs, present), *options),
            wanted,
            grad_mode,
            lambda results: self._again(inputs, results),
        )

    def _fake(
        self,
        inputs: list[Tensor],
        present: list[bool],
        wanted: list[bool],
        grad_mode: bool,
        *options: object,
    ) -> list[Tensor]:
        return [*self._results_like(_spread(inputs, present), *options), fake_handle()]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        tensors, present, ctx.wanted = inputs[:3]
        ctx.arguments = len(inputs)
        ctx.wanted_tensors = [want for want, has in zip(ctx.wanted, present, strict=True) if has]
        learning = [each for each, want in zip(tensors, ctx.wanted_tensors, strict=True) if want]
        ctx.types = [_FLOAT_TYPES.index(each.dtype) for each in learning]
        ctx.ranks = [each.dim() for each in learning]
        ctx.sizes = [size for each in learning for size in each.shape]
        ctx.save_for_backward(output[-1], *self._again(tensors, output))

    @staticmethod
    def _differentiate(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
        tape, *again = ctx.saved_tensors
        gradients = _backward(
            upstream[:-1], tape, again, ctx.wanted, ctx.types, ctx.ranks, ctx.sizes
        )
        return _spread(gradients, ctx.wanted_tensors), *[None] * (ctx.arguments - 1)


def fake_handle() -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")
