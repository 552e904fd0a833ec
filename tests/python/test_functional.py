import pytest
import torch
from models import assert_same_function, leaf
from torch.nn import functional as plain

import amaxis
from amaxis import functional


def plain_attention(q, k, v, sees=None, scale=None, softcap=None, sinks=None):
    """On [..., length, heads, size]."""
    k, v = (each.repeat_interleave(q.size(-2) // each.size(-2), -2) for each in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) * (scale or q.size(-1) ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if sees is not None:
        scores = scores.masked_fill(~sees.to(q.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1)[..., : k.size(-3)], v)


def plain_delta(q, k, v, g, beta, state):
    outputs = []
    for t in range(q.size(1)):
        state = state * g[:, t, :, None, None].exp()
        u = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhkv,bhk->bhv", state, k[:, t]))
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], u)
        outputs.append(torch.einsum("bhkv,bhk->bhv", state, q[:, t]) * q.size(-1) ** -0.5)
    return torch.stack(outputs, 1), state


def dense(device):
    inputs = [leaf(2, 5, 4, 8), leaf(2, 7, 2, 8), leaf(2, 7, 2, 6), leaf(4)]
    options = {"scale": 0.7, "softcap": 2.0}
    sees = torch.ones(5, 7).tril(2).triu(-1).bool()
    return (
        inputs,
        lambda q, k, v, s: functional.attention(q, k, v, causal=True, window=3, sinks=s, **options),
        lambda q, k, v, s: plain_attention(q, k, v, sees, sinks=s, **options),
    )


def packed(device):
    plan = amaxis.SequencePlan(torch.tensor([0, 2, 7]), device)
    sees = torch.block_diag(torch.ones(2, 2), torch.ones(5, 5)).bool()
    return (
        [leaf(7, 2, 8) for _ in range(3)],
        lambda q, k, v: functional.attention(q, k, v, plan=plan),
        lambda q, k, v: plain_attention(q, k, v, sees),
    )


def paged_plan(device):
    """Two queries at the end of six tokens, which lie in pages 2 and 0."""
    return amaxis.PagedPlan([[2, 0]], [6], [0, 0], [4, 5], pages=3, page_size=4, device=device)


def history(cache):
    return torch.cat([cache[2], cache[0, :2]])


def paged(device):
    plan, sees = paged_plan(device), torch.ones(2, 6).tril(4).bool()
    return (
        [leaf(2, 4, 8), leaf(3, 4, 2, 8), leaf(3, 4, 2, 8)],
        lambda q, k, v: functional.paged_attention(plan, q, k, v),
        lambda q, k, v: plain_attention(q, history(k), history(v), sees),
    )


def paged_mla(device):
    plan, sees = paged_plan(device), torch.ones(2, 6).tril(4).bool()

    def expanded(q, q_pos, latent, k_pos):
        keys = history(torch.cat([latent, k_pos], -1))
        return plain_attention(torch.cat([q, q_pos], -1), keys, history(latent), sees)

    inputs = [leaf(2, 4, 8), leaf(2, 4, 4), leaf(3, 4, 1, 8), leaf(3, 4, 1, 4)]
    return inputs, lambda *tensors: functional.paged_mla(plan, *tensors), expanded


def delta(device):
    def through(rule):
        def run(q, k, v, g, beta, state):
            out, state = rule(q, plain.normalize(k, dim=-1), v, -g.exp(), beta.sigmoid(), state)
            return torch.cat([out.flatten(), state.flatten()])

        return run

    inputs = [leaf(2, 5, 2, 4), leaf(2, 5, 2, 4), leaf(2, 5, 2, 6), leaf(2, 5, 2), leaf(2, 5, 2)]
    ours = through(lambda *given: functional.gated_delta(*given[:5], initial_state=given[5]))
    return [*inputs, leaf(2, 2, 4, 6)], ours, through(plain_delta)


def norm(device):
    return (
        [leaf(3, 5, 16), leaf(16)],
        lambda x, weight: functional.rms_norm(x, weight, 0.1),
        lambda x, weight: plain.rms_norm(x, [16], weight, 0.1),
    )


def gates(device):
    def ours(gate, up):
        geglus = functional.geglu(gate, up), functional.geglu(gate, up, "tanh")
        return torch.stack([functional.swiglu(gate, up), functional.glu(gate, up), *geglus])

    def theirs(gate, up):
        gelus = plain.gelu(gate), plain.gelu(gate, approximate="tanh")
        return torch.stack([plain.silu(gate), gate.sigmoid(), *gelus]) * up

    return [leaf(4, 9), leaf(4, 9)], ours, theirs


def loss(device):
    targets = torch.tensor([3, 0, 7, 0], device=device)
    return (
        [leaf(4, 9)],
        lambda logits: functional.cross_entropy(logits, targets, ignore_index=0, softcap=2.0),
        lambda logits: plain.cross_entropy(2 * (logits / 2).tanh(), targets, ignore_index=0),
    )


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("case", [dense, packed, paged, paged_mla, delta, norm, gates, loss])
def test_an_operator_and_its_gradients_follow_the_formula(case, compiled, device):
    inputs, ours, theirs = case(device)
    inputs = [each.detach().to(device).requires_grad_() for each in inputs]
    if compiled:
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same_function(lambda: ours(*inputs), lambda: theirs(*inputs), inputs, tolerance=1e-4)


def test_bad_arguments_are_named():
    q = torch.randn(1, 4, 2, 8)
    with pytest.raises(amaxis.Error, match="causal: expected one of"):
        functional.attention(q, q, q, causal="left")
    with pytest.raises(amaxis.Error, match="k: expected"):
        functional.attention(q, q[..., :4], q)
    with pytest.raises(amaxis.Error, match="offsets"):
        amaxis.SequencePlan([0, 5, 3], "cpu")
