"""The FP8 modules. Each has the parameters and options of the C++ layer of the same name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from . import _C
from ._layer import Layer, Place, ScalingState
from ._operator import Operator
from ._plans import Device, SequencePlan, handle_of
from ._recipe import RecipeSource
from .functional import _LOSS, _like_loss

__all__ = [
    "Attention",
    "GatedDelta",
    "GroupedLinear",
    "LatentAttention",
    "Layer",
    "Linear",
    "LinearCrossEntropy",
    "Mlp",
    "Moe",
    "NormLinear",
    "Rope",
    "ScalingState",
    "Yarn",
]


class Linear(Layer, torch.nn.Linear):
    """`torch.nn.Linear`, with all three of its products in FP8."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: RecipeSource = "current",
        name: str | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._start_linear(recipe, name)

    def _start_linear(self, recipe: RecipeSource, name: str | None) -> None:
        self._start("Linear", recipe, name, {"outputs": self.weight.size(0)})

    def _weights(self) -> list[Tensor | None]:
        return [self.weight, self.bias]

    def _gatherable(self) -> list[list[Place]]:
        return [[(self, "weight")]]

    def forward(self, input: Tensor) -> Tensor:
        return self._run(input, self.out_features)

    def extra_repr(self) -> str:
        scaling = self.recipe.resolve(self.layer_name or "linear")["scaling"]
        return f"{super().extra_repr()}, scaling={scaling}"


@dataclass(frozen=True)
class Yarn:
    """Stretches RoPE over a longer context. See docs/attention.md."""

    factor: float
    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    attention_factor: float | None = None


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding. With `dimensions` of 0, a whole head rotates."""

    dimensions: int = 0
    base: float = 10000.0
    frequencies: Sequence[float] = ()
    interleaved: bool = False
    yarn: Yarn | None = None


_LLAMA_ROPE = Rope()
_DEEPSEEK_ROPE = Rope(interleaved=True)


class _CoreMadeLayer(Layer):
    """A layer whose core knows its parameters' names, shapes and first values."""

    def __init__(self, kind: str, arguments: dict[str, Any]) -> None:
        """`arguments` are the `locals()` of the constructor."""
        super().__init__()
        others = ("self", "__class__", "recipe", "name", "device", "dtype")
        options = {key: value for key, value in arguments.items() if key not in others}
        if options.get("rope") is not None:
            options["rope"] = asdict(options["rope"])
        self._start(kind, arguments["recipe"], arguments["name"], options)

        device = arguments["device"] or torch.get_default_device()
        taken = self._core.take_parameters()
        self._weight_names = tuple(entry and entry[0] for entry in taken)
        for name, values in filter(None, taken):
            self.register_parameter(name, torch.nn.Parameter(values.to(device, arguments["dtype"])))

    def _weights(self) -> list[Tensor | None]:
        return [None if name is None else getattr(self, name) for name in self._weight_names]

    def reset_parameters(self) -> None:
        """Draws the parameters again, as after `to_empty`, and starts the scales afresh."""
        with torch.no_grad():
            for name, values in filter(None, self._new_core(self.layer_name).take_parameters()):
                getattr(self, name).copy_(values)
        self.set_extra_state(None)

    def extra_repr(self) -> str:
        given = {key: value for key, value in self._options.items() if value and key != "rope"}
        return ", ".join(f"{key}={value}" for key, value in given.items())


class NormLinear(_CoreMadeLayer):
    """An RMSNorm that writes straight into a Linear's FP8 cast."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        epsilon: float = 1e-6,
        recipe: RecipeSource = "current",
        name: str | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__("NormLinear", locals())
        self.out_features = out_features

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x, self.out_features)


class Mlp(_CoreMadeLayer):
    """`down(gate(g) * u)`, where `g` and `u` are the halves of `gate_up(norm(x))`."""

    def __init__(
        self,
        width: int,
        hidden: int,
        *,
        gate: Literal["silu", "sigmoid", "gelu", "gelu_tanh"] = "silu",
        norm: bool = False,
        bias: bool = False,
        epsilon: float = 1e-6,
        recipe: RecipeSource = "current",
        name: str | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__("Mlp", locals())

    def _gatherable(self) -> list[list[Place]]:
        return [[(self, "gate_up")], [(self, "down")]]

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x, x.size(-1))


class _Mixer(_CoreMadeLayer):
    def forward(self, x: Tensor, plan: SequencePlan | None = None) -> Tensor:
        """`x` is [batch, length, width] or [length, width], or has the tokens of `plan`."""
        return self._run(x, x.size(-1), handle_of(plan))


class Attention(_Mixer):
    """Self-attention between two FP8 projections. See docs/attention.md."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        kv_heads: int = 0,
        head_size: int = 0,
        causal: bool = True,
        window: int = -1,
        scale: float | None = None,
        softcap: float = 0.0,
        sinks: bool = False,
        rope: Rope | None = _LLAMA_ROPE,
        qkv_bias: bool = False,
        out_bias: bool = False,
        input_norm: bool = False,
        head_norms: bool = False,
        head_norm_offset: float = 0.0,
        norm_epsilon: float = 1e-6,
        output_gate: bool = False,
        deterministic: bool = False,
        recipe: RecipeSource = "current",
        name: str | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__("Attention", locals())


class LatentAttention(_Mixer):
    """DeepSeek V3's multi-head latent attention. See docs/latent_attention.md."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        latent_size: int,
        plain_size: int,
        positional_size: int,
        value_size: int,
        query_rank: int = 0,
        scale: float | None = None,
        rope: Rope | None = _DEEPSEEK_ROPE,
        input_norm: bool = False,
        norm_epsilon: float = 1e-6,
        deterministic: bool = False,
        recipe: RecipeSource = "current",
        name: str | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__("LatentAttention", locals())


class GatedDelta(_Mixer):
    """The gated delta rule between FP8 projections. See docs/gated_delta.md."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key_size: int,
        value_size: int,
        variant: Literal["gated_delta_net", "kda"] = "gated_delta_net",
        key_heads: int = 0,
        conv_width: int = 4,
        gate_rank: int = 0,
        norm_epsilon: float = 1e-6,
        recipe: RecipeSource = "current",
        name: str | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__("GatedDelta", locals())


class Moe(_CoreMadeLayer):
    """A mixture of SwiGLU experts. Its backward pass adds the Switch loss. See docs/experts.md."""

    def __init__(
        self,
        width: int,
        experts: int,
        hidden: int,
        *,
        shared_hidden: int = 0,
        norm: bool = False,
        epsilon: float = 1e-6,
        top_k: int = 2,
        scoring: Literal["softmax", "sigmoid"] = "softmax",
        normalize: bool = True,
        scale: float = 1.0,
        groups: int = 1,
        top_groups: int = 1,
        balance_coefficient: float = 0.0,
        bias_rate: float = 0.0,
        recipe: RecipeSource = "current",
        name: str | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__("Moe", locals())
        self._loss_scale = 1.0

    def _new_core(self, name: str | None) -> _C.Core:
        core = super()._new_core(name)
        core.set_loss_scale(getattr(self, "_loss_scale", 1.0))
        return core

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x, x.size(-1))

    def balance_loss(self) -> Tensor:
        """The Switch loss of the latest training pass, for logging. It has no gradient."""
        return self._core.balance_loss()

    def set_loss_scale(self, scale: float) -> None:
        """Gives the Switch loss the factor that your own has, such as 1 / microbatches."""
        self._core.set_loss_scale(scale)
        self._loss_scale = scale

    def choice_bias(self) -> Tensor:
        """A copy of the router's bias, which is part of the scaling state."""
        return self._prepared_core().choice_bias()

    def set_choice_bias(self, bias: Tensor) -> None:
        self._prepared_core().set_choice_bias(bias)


class GroupedLinear(_CoreMadeLayer):
    """A Linear without a bias for each expert, on rows that are sorted by expert."""

    def __init__(
        self,
        experts: int,
        in_features: int,
        out_features: int,
        *,
        recipe: RecipeSource = "current",
        name: str | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__("GroupedLinear", locals())
        self.out_features = out_features

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        """`offsets` is [experts + 1] on x's device, and says where each expert's rows begin."""
        return self._run(x, self.out_features, offsets.int())


_head = Operator(
    "linear_cross_entropy",
    f"Tensor core, bool is_transient, bool training, {_LOSS}",
    _C.linear_cross_entropy,
    _like_loss,
    autocasts=1,
)


class LinearCrossEntropy(_CoreMadeLayer):
    """A language model's head and loss, which never holds all the logits. See docs/loss.md."""

    def __init__(
        self,
        width: int,
        vocabulary: int,
        *,
        bias: bool = False,
        norm: bool = False,
        norm_epsilon: float = 1e-6,
        chunk_tokens: int = 0,
        recipe: RecipeSource = "current",
        name: str | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__("LinearCrossEntropy", locals())
        self.vocabulary = vocabulary

    def forward(
        self,
        x: Tensor,
        targets: Tensor,
        *,
        ignore_index: int = -100,
        scale: float | None = None,
        softcap: float | None = None,
        z_loss: float = 0.0,
        token_weights: Tensor | None = None,
    ) -> Tensor:
        """The mean loss, or with a `scale` that times the sum."""
        call = self._handle, self._is_fsdp_managed_module, self.training
        loss = targets, token_weights, scale, ignore_index, softcap or 0.0, z_loss
        return _head([x, *self._weights()], *call, *loss)[0]

    def logits(self, x: Tensor) -> Tensor:
        """For sampling: [..., vocabulary], with no soft cap and no gradient."""
        with torch.no_grad():
            return self._run(x, self.vocabulary)
