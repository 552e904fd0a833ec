from functools import partial

import pytest
import torch
from models import Run, batch, memory_in_use, net, states_of
from torch.utils.checkpoint import checkpoint


def recomputing(model, reentrant):
    model.run_block = partial(checkpoint, use_reentrant=reentrant)
    return model


def with_gradient(step, device, rows=16):
    """Reentrant recomputation needs an input that has one."""
    return batch(step, device, rows).requires_grad_()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ["current", "delayed", "block"])
def test_it_is_bit_identical(recipe, reentrant, device):
    plain = Run(net(recipe, device), data=with_gradient)
    run = Run(recomputing(net(recipe, device), reentrant), data=with_gradient)
    assert run.train(5) == plain.train(5)
    assert states_of(run.model) == states_of(plain.model)
    assert all(map(torch.equal, run.model.parameters(), plain.model.parameters()))


def peak_bytes(model, x):
    """Of a forward and a backward pass, after the first."""
    model(x).backward()
    return max(memory_in_use(lambda: model(x).backward(), x.device))


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_frees_the_saved_activations(reentrant, device):
    # Here all that a block saves is amaxis's.
    shape = {"blocks": 8, "hidden": 256}
    x = with_gradient(0, device, rows=1024)
    plain = peak_bytes(net(device=device, **shape), x)
    assert peak_bytes(recomputing(net(device=device, **shape), reentrant), x) < 0.4 * plain


def test_a_graph_can_be_kept():
    model = net()
    loss = model(batch(0))
    first = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, list(model.parameters()))))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_offloading_by_copies_is_refused_by_name():
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved.detach().clone(), lambda x: x
    ):
        loss = net()(batch(0))
    with pytest.raises(RuntimeError, match="cannot be offloaded"):
        loss.backward()


def test_save_on_cpu_changes_nothing(device):
    run = Run(net(device=device))
    with torch.autograd.graph.save_on_cpu():
        losses = run.train(4)
    assert losses == Run(net(device=device)).train(4)
