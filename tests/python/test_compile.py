from functools import partial

import pytest
import torch
from models import Run, batch, llama, net, relative_error, states_of, tokens
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import amaxis


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize("variant", ["plain", "recomputed", "autocast", "dynamic"])
def test_one_graph_trains_as_the_eager_model_does(variant, device, tmp_path):
    def run_of(compiler):
        model = net(device=device)
        if variant == "recomputed":
            model.run_block = partial(checkpoint, use_reentrant=False)
        forward = compiler(model)
        if variant == "autocast":
            forward = torch.autocast(device.type, torch.bfloat16)(forward)
        sizes = (lambda step: 8 + step) if variant == "dynamic" else (lambda step: 16)
        run = Run(model, forward, lambda step, device: batch(step, device, sizes(step)))
        run.hooks.log_to(tmp_path / "log")
        return run

    options = {"fullgraph": True, "backend": "aot_eager", "dynamic": variant == "dynamic"}
    compiled, eager = run_of(partial(torch.compile, **options)), run_of(lambda model: model)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert compiled.train(5) == eager.train(5)
    assert states_of(compiled.model) == states_of(eager.model)


def test_equal_blocks_share_one_graph():
    model, counter = net(blocks=10), CompileCounterWithBackend("aot_eager")
    for block in model.blocks:
        block.compile(fullgraph=True, backend=counter)
    data = lambda step, device: batch(step).requires_grad_()  # noqa: E731
    assert Run(model, data=data).train(2) == Run(net(blocks=10)).train(2)
    assert counter.frame_count == 1


def test_a_compiled_evaluation_observes_nothing():
    run = Run(net())
    with torch.no_grad():
        x = 100 * batch(0)
        assert torch.compile(run.model, fullgraph=True, backend="aot_eager")(x) == run.model(x)
    assert run.train(3) == Run(net()).train(3)


def test_inductor_takes_a_padded_llama_whole(device):
    """Inductor reuses memory, which must not be any that a backward pass still reads."""
    ids = tokens(0, device)
    inputs = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    inputs["attention_mask"][0, :3] = 0
    results = []
    for compiler in partial(torch.compile, fullgraph=True), lambda model: model:
        model = amaxis.convert(llama(device, "amaxis", num_hidden_layers=1), "delayed")
        loss = compiler(model)(**inputs, use_cache=False).loss
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    # Inductor rounds otherwise, which can move a value to the next code.
    assert max(relative_error(got, expected) for got, expected in zip(*results, strict=True)) < 0.02
