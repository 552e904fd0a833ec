"""The binding of the fused and mixing layers. tests/layers checks their mathematics."""

import copy

import pytest
import torch
from models import assert_same_function, leaf, states_of
from torch.nn import functional

import amaxis
from amaxis import nn

UNSCALED = {"scaling": "none"}
LATENT = {"latent_size": 16, "plain_size": 8, "positional_size": 4, "value_size": 8}
LAYERS = {
    "NormLinear": lambda **o: nn.NormLinear(32, 24, bias=True, **o),
    "Mlp": lambda **o: nn.Mlp(32, 40, norm=True, gate="gelu", **o),
    "Attention": lambda **o: nn.Attention(
        32,
        4,
        kv_heads=2,
        sinks=True,
        head_norms=True,
        input_norm=True,
        output_gate=True,
        deterministic=True,
        **o,
    ),
    "LatentAttention": lambda **o: nn.LatentAttention(
        32, 2, query_rank=8, rope=nn.Rope(yarn=nn.Yarn(4, 8)), deterministic=True, **LATENT, **o
    ),
    "GatedDelta": lambda **o: nn.GatedDelta(32, 2, key_size=8, value_size=8, variant="kda", **o),
    "Moe": lambda **o: nn.Moe(32, 4, 16, shared_hidden=8, bias_rate=0.01, **o),
    "GroupedLinear": lambda **o: nn.GroupedLinear(3, 32, 8, **o),
    "LinearCrossEntropy": lambda **o: nn.LinearCrossEntropy(32, 20, norm=True, chunk_tokens=8, **o),
}


def loss_of(layer, x, forward=None):
    """x is [2, 10, 32]."""
    forward = layer if forward is None else forward
    if isinstance(layer, nn.LinearCrossEntropy):
        return forward(x, torch.arange(20, device=x.device).view(2, 10), z_loss=1e-3)
    if isinstance(layer, nn.GroupedLinear):
        y = forward(x.flatten(0, 1), torch.tensor([0, 7, 7, 20], device=x.device))
    else:
        y = forward(x)
    return (y - 1).square().mean()


def train(layer, x, steps, forward=None):
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.2)
    hooks = amaxis.StepHooks(layer)
    losses = []
    for _ in range(steps):
        loss = loss_of(layer, x, forward)
        loss.backward()
        hooks.step(optimizer)
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("kind", LAYERS)
def test_each_learns_resumes_copies_recomputes_and_compiles(kind, device):
    layer = LAYERS[kind](recipe="delayed", device=device)
    x = leaf(2, 10, 32, device=device)
    first = train(layer, x, 3)
    assert first[-1] < first[0]

    resumed = LAYERS[kind](recipe="delayed", device=device)
    resumed.load_state_dict(layer.state_dict())
    recomputed, compiled = copy.deepcopy(layer), copy.deepcopy(layer)

    def recompute(*args, **kwargs):
        return torch.utils.checkpoint.checkpoint(recomputed, *args, use_reentrant=False, **kwargs)

    expected = train(layer, x, 3)
    assert train(resumed, x, 3) == expected
    assert train(recomputed, x, 3, recompute) == expected
    torch.compiler.reset()
    graph = torch.compile(compiled, fullgraph=True, backend="aot_eager")
    assert train(compiled, x, 3, graph) == expected
    assert states_of(resumed) == states_of(recomputed) == states_of(compiled) == states_of(layer)


def test_the_fused_layers_compute_their_formulas(device):
    x = leaf(3, 5, 32, device=device)
    normed = nn.NormLinear(32, 24, bias=True, epsilon=0.5, recipe=UNSCALED, device=device)
    mlp = nn.Mlp(32, 40, norm=True, bias=True, gate="gelu_tanh", recipe=UNSCALED, device=device)
    for parameter in *normed.parameters(), *mlp.parameters():
        torch.nn.init.normal_(parameter)

    def plain_normed():
        return functional.linear(
            functional.rms_norm(x, [32], normed.norm, 0.5), normed.weight, normed.bias
        )

    def plain_mlp():
        inner = functional.rms_norm(x, [32], mlp.norm, 1e-6)
        gate, up = functional.linear(inner, mlp.gate_up, mlp.gate_up_bias).chunk(2, -1)
        hidden = functional.gelu(gate, approximate="tanh") * up
        return functional.linear(hidden, mlp.down, mlp.down_bias)

    assert_same_function(lambda: normed(x), plain_normed, [x, *normed.parameters()])
    assert_same_function(lambda: mlp(x), plain_mlp, [x, *mlp.parameters()])


def test_the_head_is_a_linear_and_a_loss(device):
    head = nn.LinearCrossEntropy(32, 20, bias=True, chunk_tokens=4, recipe=UNSCALED, device=device)
    x, targets = leaf(9, 32, device=device), torch.tensor([1, 2, -100] * 3, device=device)
    logits = lambda: functional.linear(x, head.weight, head.bias)  # noqa: E731
    assert_same_function(
        lambda: head(x, targets),
        lambda: functional.cross_entropy(logits(), targets),
        [x, *head.parameters()],
    )
    torch.testing.assert_close(head.logits(x), logits())


@pytest.mark.parametrize("kind", ["Attention", "LatentAttention", "GatedDelta"])
def test_a_plan_keeps_packed_sequences_apart(kind, device):
    layer = LAYERS[kind](recipe=UNSCALED, device=device)
    x = leaf(12, 32, device=device)
    plan = amaxis.SequencePlan([0, 5, 12], device)
    assert_same_function(
        lambda: layer(x, plan),
        lambda: torch.cat([layer(x[:5]), layer(x[5:])]),
        [x, *layer.parameters()],
        tolerance=1e-4,
    )


def test_a_routers_bias_and_loss_are_within_reach(device):
    moe = nn.Moe(32, 4, 16, balance_coefficient=0.1, top_k=1, device=device)
    moe.set_choice_bias(torch.tensor([0.0, 9.0, 0.0, 0.0]))
    moe(torch.randn(16, 32, device=device)).sum().backward()
    assert [bool(each.any()) for each in moe.down.grad] == [False, True, False, False]
    assert moe.balance_loss() > 0
    assert copy.deepcopy(moe).choice_bias().tolist() == [0, 9, 0, 0]


def test_a_layer_from_the_meta_device_can_be_initialised():
    with torch.device("meta"):
        layer = nn.Attention(32, 4, input_norm=True, dtype=torch.bfloat16)
    assert layer.qkv.is_meta and layer.qkv.dtype == torch.bfloat16
    layer.to_empty(device="cpu").reset_parameters()
    assert layer.input_norm.eq(1).all() and 0.05 < layer.qkv.std() < 0.2


def test_bad_options_are_named():
    with pytest.raises(amaxis.Error, match=r"gate: expected one of silu, .* got 'relu'"):
        nn.Mlp(8, 8, gate="relu")
    with pytest.raises(TypeError, match=r"heads: cannot be 2\.5"):
        nn.Attention(8, 2.5)
    with pytest.raises(amaxis.Error, match="hidden: expected 1 or more"):
        nn.Mlp(8, 0)
