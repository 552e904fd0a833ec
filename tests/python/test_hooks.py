import copy
import math

import pytest
import torch
from models import Block, Run, batch, net, states_of
from torch import nn

import amaxis


def test_a_step_clips_as_torch_does(device):
    model = net(device=device)
    model(batch(0, device)).backward()
    twin = [nn.Parameter(each.detach().clone()) for each in model.parameters()]
    for ours, theirs in zip(model.parameters(), twin, strict=True):
        theirs.grad = ours.grad.clone()
    norm = nn.utils.clip_grad_norm_(twin, 0.1).item()
    torch.optim.SGD(twin, lr=1).step()
    result = amaxis.StepHooks(model).step(torch.optim.SGD(model.parameters(), lr=1), clip=0.1)
    assert result == (pytest.approx(norm, rel=1e-5), False) and norm > 0.1
    torch.testing.assert_close(list(model.parameters()), twin)


def test_delayed_scales_come_from_the_history(device):
    run = Run(net(device=device))
    run.train(3)
    state = states_of(run.model)["blocks.0.mix"]
    largest = max(batch(step).abs().max().item() for step in range(3))
    assert state.step == 3 and state.scales["input"] == pytest.approx(largest / 448)


def train_attached(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    amaxis.StepHooks(model).attach(optimizer, clip=1.0)
    losses = []
    for step in range(steps):
        loss = model(batch(step, next(model.parameters()).device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_attach_does_what_step_does(device):
    run, model = Run(net(device=device)), net(device=device)
    assert train_attached(model, 5) == run.train(5)
    assert states_of(model) == states_of(run.model)


def test_step_on_an_attached_optimizer_advances_once():
    run = Run(net())
    run.hooks.attach(run.optimizer)
    assert run.train(4) == Run(net()).train(4)
    with pytest.raises(amaxis.Error, match="an optimizer already"):
        run.hooks.attach(run.optimizer)


def test_an_attached_optimizer_may_take_a_closure():
    run = Run(net())
    run.hooks.attach(run.optimizer)
    run.optimizer.step(lambda: run.model(batch(0)).backward())
    assert all(state.primed["grad"] for state in states_of(run.model).values())


@pytest.mark.parametrize("attached", [False, True])
def test_a_step_whose_gradients_are_not_finite_changes_no_weight(attached, device):
    run = Run(net(device=device))
    run.train(1)
    before = copy.deepcopy(list(run.model.parameters()))
    (run.model(batch(1, device)) * math.inf).backward()
    if attached:
        run.hooks.attach(run.optimizer)
        run.optimizer.step()
    else:
        assert run.hooks.step(run.optimizer).skipped
    assert all(map(torch.equal, run.model.parameters(), before))
    assert all(each.grad is not None for each in run.model.parameters())
    run.optimizer.zero_grad()
    assert math.isfinite(sum(run.train(2)))


def test_several_optimizers_share_one_step():
    run = Run(net())
    parameters = list(run.model.parameters())
    optimizers = [torch.optim.AdamW(part, lr=0.01) for part in (parameters[:3], parameters[3:])]
    whole = Run(net())
    for step in range(3):
        run.model(batch(step)).backward()
        run.hooks.step(optimizers, clip=1.0)
        run.model.zero_grad()
    whole.train(3)
    assert all(map(torch.equal, parameters, whole.model.parameters()))


def test_without_hooks_the_weights_are_followed_and_delayed_scaling_warns():
    def train(recipe):
        model = net(recipe)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for step in range(20):
            optimizer.zero_grad()
            loss = model(batch(step))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return loss.item()

    with pytest.warns(RuntimeWarning, match="have not advanced"):
        assert train("delayed") == train("current")
    assert train("current") == pytest.approx(Run(net("current")).train(20)[-1], rel=0.05)


def test_hooks_refuse_a_model_that_was_not_converted():
    with pytest.raises(amaxis.Error, match="convert first"):
        amaxis.StepHooks(net(None))


def test_layers_without_names_of_their_own_get_their_places():
    block = amaxis.convert(Block(48), "delayed")
    recipe = {"scaling": "delayed", "overrides": [{"layers": "2", "scaling": "rowwise"}]}
    model = nn.Sequential(block, copy.deepcopy(block), amaxis.nn.Linear(32, 1, recipe=recipe))
    Run(model, forward=lambda x: model(x).mean()).train(1)
    states = states_of(model)
    assert {"0.mix", "1.mix", "1.mlp.gate_up_proj"} < set(states)
    assert states["2"].settings["scaling"] == "rowwise"


def test_a_new_name_may_not_lose_an_override():
    recipe = {"overrides": [{"layers": "mix", "scaling": "rowwise"}]}
    model = nn.Sequential(*(amaxis.convert(Block(48), recipe) for _ in range(2)))
    with pytest.raises(amaxis.Error, match="several layers are called 'mix'"):
        amaxis.StepHooks(model)


@pytest.mark.parametrize("fused", [False, True])
def test_attach_clips_the_true_gradients_under_a_grad_scaler(fused):
    def weights_after(scale):
        model = net("current")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)
        amaxis.StepHooks(model).attach(optimizer, clip=0.5)
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        scaler.scale(model(batch(0))).backward()
        scaler.step(optimizer)
        return list(model.parameters())

    torch.testing.assert_close(weights_after(1024.0), weights_after(1.0))


def test_training_in_eval_mode_warns():
    with pytest.warns(UserWarning, match="model.train"):
        Run(net().eval()).train(1)
