"""A converted model among torch's other features."""

import copy
import pickle
import sys
import threading
import time

import pytest
import torch
from models import WIDTH, Run, assert_same_function, batch, leaf, net, relative_error, states_of
from torch import nn

import amaxis

UNSCALED = {"scaling": "none"}


def test_without_fp8_it_is_torchs_linear(device):
    layer = amaxis.nn.Linear(24, 40, device=device, recipe=UNSCALED)
    x = leaf(24, 3, 5, device=device)
    assert_same_function(
        lambda: layer(x.permute(1, 2, 0)),
        lambda: nn.functional.linear(x.permute(1, 2, 0), layer.weight, layer.bias),
        [x, *layer.parameters()],
    )


def test_it_matches_torchaos_emulation(device):
    float8 = pytest.importorskip("torchao.float8")
    plain = nn.Sequential(nn.Linear(64, 48)).to(device)
    theirs = float8.convert_to_float8_training(
        copy.deepcopy(plain), config=float8.Float8LinearConfig(emulate=True)
    )
    ours = amaxis.convert(plain, {"scaling": "current", "strategy": "carrier"})
    x, upstream = torch.randn(32, 64, device=device), torch.randn(32, 48, device=device)
    results = []
    for model in ours, theirs:
        given = x.clone().requires_grad_()
        y = model(given)
        results.append([y, *torch.autograd.grad(y, [given, *model.parameters()], upstream)])
    assert max(relative_error(got, expected) for got, expected in zip(*results, strict=True)) < 1e-6
    assert relative_error(results[0][0], nn.functional.linear(x, *plain.parameters())) > 1e-2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_its_type_and_keeps_the_gradients_own(dtype, device):
    layer = amaxis.nn.Linear(8, 8, device=device)
    x = leaf(4, 8, device=device)
    with torch.autocast(device.type, dtype):
        y = layer(x)
    assert torch.equal(y, layer(x.to(dtype)))
    y.sum().backward()
    assert (y.dtype, x.grad.dtype, layer.weight.grad.dtype) == (dtype, x.dtype, torch.float32)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_leaves_training_as_it_is(mode, device):
    run = Run(net(device=device))
    losses = []
    for step in range(4):
        with mode():
            assert not run.model(100 * batch(9, device)).requires_grad
        run.model.eval()(100 * batch(9, device))
        run.model.train()
        losses += run.train([step])
    assert losses == Run(net(device=device)).train(4)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_has_the_state_and_goes_its_own_way(duplicate, device):
    run = Run(net(device=device))
    run.train(3)
    random_state = torch.get_rng_state()
    twin = duplicate(run.model)
    assert torch.equal(torch.get_rng_state(), random_state)
    before = states_of(run.model)
    assert states_of(twin) == before
    losses = Run(twin).train(3)
    assert states_of(run.model) == before
    assert losses == Run(run.model).train(3)


def test_to_keeps_the_state(device):
    run = Run(net())
    run.train(3)
    state, loss = states_of(run.model), run.model(batch(0))
    run.model.to(device, torch.float64).to("cpu", torch.float32)
    assert states_of(run.model) == state and run.model(batch(0)) == loss
    run.model.to(device, torch.bfloat16)
    optimizer = torch.optim.SGD(run.model.parameters(), lr=0.1)
    run.model(batch(0, device).bfloat16()).backward()
    assert not run.hooks.step(optimizer).skipped
    assert {each.step for each in states_of(run.model).values()} == {4}


def test_a_model_from_the_meta_device_trains():
    with torch.device("meta"):
        model = net(device="meta")
    model.to_empty(device="cpu").load_state_dict(net(None).state_dict())
    assert Run(model).train(3) == Run(net()).train(3)


def test_an_edit_of_a_weight_is_seen():
    run = Run(net())
    run.train(3)
    layer, x = run.model.blocks[0].mix, batch(0)
    with torch.no_grad():
        layer.weight.mul_(1000)
    assert relative_error(layer(x), nn.functional.linear(x, layer.weight, layer.bias)) < 0.1


def test_each_backward_pass_has_its_own_forward_passs_weight():
    layer = amaxis.nn.Linear(8, 8, bias=False)
    x = leaf(4, 8)
    weights = [torch.randn(8, 8), torch.randn(8, 8)]
    outputs = [torch.func.functional_call(layer, {"weight": each}, x) for each in weights]
    for y, weight in zip(outputs, weights, strict=True):
        (gradient,) = torch.autograd.grad(y.sum(), x)
        assert relative_error(gradient, torch.ones(4, 8) @ weight) < 0.1


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.lora_a = nn.Linear(base.in_features, 4, bias=False)
        self.lora_b = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x))


@pytest.mark.parametrize("converts_first", [True, False])
def test_lora_trains_beside_frozen_weights(converts_first, device):
    model = net("delayed" if converts_first else None).requires_grad_(False)
    for block in model.blocks:
        block.mix, block.mlp.w1 = Lora(block.mix), Lora(block.mlp.w1)
    amaxis.convert(model.to(device), "delayed")
    assert type(model.blocks[0].mix.lora_a) is nn.Linear
    frozen = model.blocks[0].mix.base.weight.clone()
    losses = Run(model).train(30)
    assert losses[-3] < 0.9 * losses[0]
    assert model.blocks[0].mlp.w1.lora_b.weight.any()
    assert torch.equal(model.blocks[0].mix.base.weight, frozen)
    assert len(states_of(model)) == 8
    assert all(state.primed["input"] for state in states_of(model).values())
    model.load_state_dict(model.state_dict())


def test_errors_are_exceptions_that_name_the_layer_and_lose_nothing():
    run = Run(net())
    layer = run.model.blocks[1].mix
    with pytest.raises(amaxis.Error, match=r"blocks\.1\.mix.*x: expected"):
        layer(torch.randn(4, WIDTH + 1))
    with pytest.raises(amaxis.Error, match="Double"):
        layer(batch(0).double())
    with pytest.raises(amaxis.Error, match="sparse"):
        layer(batch(0).to_sparse())
    with pytest.raises(TypeError):
        layer([1.0])
    assert run.train(3) == Run(net()).train(3)

    late = run.model(batch(0))
    run.train(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        late.backward()
    x = leaf(4, WIDTH)
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


def test_an_empty_batch_has_gradients_of_zero():
    model = net()
    model.blocks[0](torch.empty(0, WIDTH)).sum().backward()
    assert not any(each.grad.any() for each in model.blocks[0].parameters())


def test_kernels_run_without_the_gil():
    """Python never takes the GIL from the worker here, so only a call that drops it lets us run."""
    layer, x = amaxis.nn.Linear(512, 512), torch.randn(512, 512)
    started, has_ended = threading.Event(), []

    def work():
        started.set()
        deadline = time.monotonic() + 20
        while not has_ended and time.monotonic() < deadline:
            layer(x)
        has_ended.append("worker")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        worker = threading.Thread(target=work)
        worker.start()
        started.wait()
        has_ended.append("main")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert has_ended == ["main", "worker"]
