"""A layer never multiplies by the cast of a weight that has since changed."""

import copy

import pytest
import torch
from models import Run, batch, net, states_of
from torch.fx.experimental.proxy_tensor import make_fx

import amaxis


def true_loss(model):
    """That of a copy, which has no casts yet."""
    return copy.deepcopy(model)(batch(0))


def edit_unseen(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.5)


@pytest.mark.parametrize("mode", ["eval", "no_grad", "no hooks"])
def test_an_edit_through_data_is_seen_outside_training(mode):
    run = Run(net())
    run.train(2)
    model = copy.deepcopy(run.model) if mode == "no hooks" else run.model.train(mode != "eval")
    with torch.set_grad_enabled(mode != "no_grad"):
        before = model(batch(0))
        edit_unseen(model)
        assert before != model(batch(0)) == true_loss(model)


def test_an_edit_through_data_after_a_step_is_seen_by_the_next():
    run = Run(net())
    run.train(2)
    edit_unseen(run.model)
    assert run.model(batch(0)) == true_loss(run.model)


def test_a_fused_optimizer_is_seen_while_the_hooks_are_idle():
    run = Run(net())
    optimizer = torch.optim.AdamW(run.model.parameters(), lr=0.01, fused=True)
    with pytest.warns(RuntimeWarning, match="have not advanced"):
        for step in range(18):
            run.model(batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert run.model(batch(0)) == true_loss(run.model)


def test_a_move_within_a_step_changes_nothing():
    run = Run(net())
    run.forward = lambda x: (run.model(x), run.model.to("cpu"))[0]
    losses = run.train(5)
    assert losses == Run(net()).train(5)


def test_an_average_of_whole_state_dicts_keeps_the_scaling_state():
    run = Run(net())
    run.train(2)
    average = copy.deepcopy(run.model)
    before = states_of(average)
    run.train(1)
    pairs = zip(average.state_dict().values(), run.model.state_dict().values(), strict=True)
    for own, new in pairs:
        own.copy_(0.7 * own + 0.3 * new)
    assert states_of(average) == before and average(batch(0)) == true_loss(average)


def test_a_replaced_forward_of_a_fused_part_is_called():
    mlp = net().blocks[0].mlp
    mlp.w2.forward = lambda hidden: hidden.sum()
    assert mlp(batch(0)).dim() == 0


def test_a_tracer_that_would_miss_the_kernels_is_refused():
    with pytest.raises(amaxis.Error, match="cannot follow"):
        make_fx(net().blocks[0].mix)(batch(0))
