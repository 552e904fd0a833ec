"""Both ranks run these together, over gloo. test_ranks.py starts them."""

import copy
import json
import math
import os
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import Run, batch, llama, net, states_of, tokens
from sharding import gathered_types, sharded
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import amaxis

FOLDER = Path(os.environ["AMAXIS_TEST_STORE"])
RANK = int(os.environ["RANK"])
ODD = {"hidden": 47}  # rows that two ranks cannot share evenly
ENGINES = {"ddp": DistributedDataParallel, "fsdp": partial(sharded, dtype=None)}


@pytest.fixture(scope="module", autouse=True)
def world():
    dist.init_process_group("gloo", f"file://{FOLDER}/store", timedelta(seconds=120), 2, RANK)
    yield
    dist.destroy_process_group()


def own_half(step, device):
    return batch(step, device).chunk(2)[RANK].requires_grad_()


def run_on_ranks(model, **options):
    return Run(model, data=own_half, **options)


def on_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@pytest.mark.parametrize("engine", ENGINES)
def test_ranks_keep_equal_scales_and_learn_as_one_does(engine):
    run = run_on_ranks(ENGINES[engine](net(**ODD)))
    losses = torch.tensor(on_both(run.train(6))).mean(0).tolist()
    first, second = on_both(states_of(run.model))
    assert first == second
    largest = max(batch(step).abs().max().item() for step in range(6))
    assert first["blocks.0.mix"].scales["input"] == pytest.approx(largest / 448)
    alone = Run(net(**ODD), group=dist.new_subgroups(1)[0])
    assert losses == pytest.approx(alone.train(6), rel=0.03)


def hybrid(shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    return partial(sharded, dtype=None, mesh=mesh)


@pytest.mark.parametrize("engine", [*ENGINES, (2, 1), (1, 2)], ids=str)
def test_the_norm_and_the_skip_are_global(engine):
    run = run_on_ranks((ENGINES.get(engine) or hybrid(engine))(net(**ODD)))
    run.model(own_half(0, "cpu")).backward()
    gradients = torch.cat([whole(each.grad).flatten() for each in run.model.parameters()])
    result = run.hooks.step(run.optimizer, clip=0.01)
    assert result.norm == pytest.approx(gradients.norm().item(), rel=1e-5)
    clipped = torch.cat([whole(each.grad).flatten() for each in run.model.parameters()])
    assert clipped.norm().item() == pytest.approx(0.01, rel=1e-3)

    before = [whole(each).detach().clone() for each in run.model.parameters()]
    if RANK == 1:
        gradient = next(run.model.parameters()).grad
        getattr(gradient, "_local_tensor", gradient)[0, 0] = math.nan
    assert run.hooks.step(run.optimizer).skipped
    assert all(map(torch.equal, map(whole, run.model.parameters()), before))


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("current", {}),
        ("delayed", {}),
        ("delayed", {"dtype": torch.float16}),
        ("delayed", {"reshard_after_forward": False}),
        ({"scaling": "current", "power_of_two_scale": True, "margin": 2}, {"dtype": None}),
    ],
    ids=str,
)
@pytest.mark.parametrize("fuse", [True, False])
def test_gathering_in_fp8_gives_the_losses_of_a_16_bit_gather(recipe, options, fuse):
    fp8 = run_on_ranks(sharded(net(recipe, fuse=fuse, **ODD), **options))
    floats = run_on_ranks(sharded(net(recipe, fuse=fuse, **ODD), **options), fp8_gather=False)
    fp8_types, float_types = gathered_types(fp8.model), gathered_types(floats.model)
    assert fp8.train(5) == floats.train(5)
    assert states_of(fp8.model) == states_of(floats.model)
    assert fp8_types == {torch.float8_e4m3fn}
    assert float_types == {options.get("dtype", torch.bfloat16) or torch.float32}


def test_finer_scales_are_gathered_as_floats():
    run = run_on_ranks(sharded(net("rowwise"), dtype=None))
    types = gathered_types(run.model)
    replicated = run_on_ranks(DistributedDataParallel(net("rowwise")))
    assert run.train(3) == pytest.approx(replicated.train(3), rel=1e-3)
    assert types == {torch.float32}


@pytest.mark.parametrize("variant", ["recomputed", "reentrant", "compiled"])
@pytest.mark.parametrize("fp8_gather", [True, False])
def test_sharding_goes_with_recomputation_and_compiling(variant, fp8_gather):
    model = net(**ODD)
    if variant == "compiled":
        torch.compiler.reset()
        for block in model.blocks:
            block.forward = torch.compile(block.forward, fullgraph=True, backend="aot_eager")
    else:
        model.run_block = partial(checkpoint, use_reentrant=variant == "reentrant")
    losses = run_on_ranks(sharded(model), fp8_gather=fp8_gather).train(3)
    assert losses == run_on_ranks(sharded(net(**ODD))).train(3)


def test_amaxiss_own_layers_can_be_sharded():
    def model():
        torch.manual_seed(0)
        options = {"recipe": "delayed"}
        own = net(None, blocks=0)
        own.blocks += [amaxis.nn.Attention(32, 4, input_norm=True, **options)]
        own.blocks += [
            amaxis.nn.Mlp(32, 16, norm=True, **options),
            amaxis.nn.Moe(32, 4, 8, **options),
        ]
        return own

    replicated = run_on_ranks(DistributedDataParallel(model())).train(3)
    assert run_on_ranks(sharded(model(), dtype=None)).train(3) == pytest.approx(
        replicated, rel=1e-3
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_a_resumed_run_is_bit_identical(engine):
    first = run_on_ranks(ENGINES[engine](net(**ODD)))
    first.train(4)
    model_state, optimizer_state = get_state_dict(first.model, first.optimizer)
    dcp.save(model_state, checkpoint_id=FOLDER / engine)
    dcp.save(optimizer_state, checkpoint_id=FOLDER / f"{engine}-optimizer")
    parameters = [whole(each).detach().clone() for each in first.model.parameters()]
    saved = {"states": states_of(first.model), "parameters": parameters}

    second = run_on_ranks(ENGINES[engine](net(seed=1, **ODD)))
    second.train(1)
    model_state, optimizer_state = get_state_dict(second.model, second.optimizer)
    dcp.load(model_state, checkpoint_id=FOLDER / engine)
    dcp.load(optimizer_state, checkpoint_id=FOLDER / f"{engine}-optimizer")
    set_state_dict(
        second.model,
        second.optimizer,
        model_state_dict=model_state,
        optim_state_dict=optimizer_state,
    )
    losses = first.train(range(4, 7))
    assert second.train(range(4, 7)) == losses
    saved["next_loss"] = [sum(on_both(losses[0])) / 2]
    if RANK == 0:
        torch.save(saved, FOLDER / f"{engine}.pt")


@pytest.mark.parametrize("has_state", [True, False])
def test_a_meta_model_takes_a_whole_state_dict_from_the_first_rank(has_state):
    source = run_on_ranks(sharded(net(**ODD)))
    source.train(2 if has_state else 0)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    entries = copy.deepcopy(get_model_state_dict(source.model, options=options))
    if not has_state:
        entries = net(None, **ODD).state_dict()
    model = sharded(net(device="meta", **ODD)).to_empty(device="cpu")
    run, types = run_on_ranks(model), gathered_types(model)
    set_model_state_dict(model, entries if RANK == 0 else {}, options=options)
    assert run.train(2) == run_on_ranks(source.model).train(2)
    assert types == {torch.float8_e4m3fn}


def test_edits_are_gathered_even_if_one_rank_makes_them_unseen():
    def losses_with(fp8_gather):
        run = run_on_ranks(sharded(net("current")), fp8_gather=fp8_gather)
        weight, losses = run.model.blocks[0].mix.weight, run.train(1)
        for evaluates in False, True, True:
            with torch.no_grad():
                weight.to_local().data.mul_(1 + RANK)
            with torch.set_grad_enabled(not evaluates):
                losses += [run.model(own_half(0, "cpu")).item()] if evaluates else run.train(1)
        return losses

    assert losses_with(fp8_gather=True) == losses_with(fp8_gather=False)


def test_the_parameters_can_be_copied_and_saved():
    run = run_on_ranks(sharded(net()))
    run.train(1)
    weight = run.model.blocks[0].mix.weight
    torch.save(weight, FOLDER / f"weight{RANK}")
    for twin in copy.deepcopy(weight), torch.load(FOLDER / f"weight{RANK}", weights_only=False):
        assert torch.equal(twin.to_local(), weight.to_local())
    with pytest.raises(amaxis.Error, match="earlier hooks"):
        amaxis.StepHooks(run.model, fp8_gather=False)


def test_early_hooks_warn():
    model = net()
    hooks = amaxis.StepHooks(model)
    sharded(model)(own_half(0, "cpu")).backward()
    with pytest.warns(UserWarning, match="before the model was sharded"):
        hooks.step(torch.optim.SGD(model.parameters(), lr=0.1))


def test_late_hooks_warn_and_gather_floats():
    model = sharded(net())
    model(own_half(0, "cpu")).backward()
    with pytest.warns(UserWarning, match="before the first forward"):
        run = run_on_ranks(model)
    assert math.isfinite(sum(run.train(2)))


def test_only_its_layer_reads_a_gathered_weight():
    run = run_on_ranks(sharded(net()))
    run.model.blocks[0].register_forward_pre_hook(lambda block, _: block.mix.weight.sum())
    with pytest.raises(amaxis.Error, match="fp8_gather=False"):
        run.train(1)


def test_ranks_with_different_recipes_are_refused():
    with pytest.raises(amaxis.Error, match="different recipes"):
        amaxis.StepHooks(net(["current", "delayed"][RANK]))


def test_the_first_rank_logs_and_exports_a_sharded_llama():
    model = amaxis.convert(llama(attention="amaxis", tie_word_embeddings=True), "delayed")
    for module in *model.model.layers, model:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    data = lambda step, device: tokens(2 * step + RANK)  # noqa: E731
    run = Run(model, lambda ids: model(input_ids=ids, labels=ids).loss, data)
    run.hooks.log_to(FOLDER / "log", health_every=1)
    losses = torch.tensor(on_both(run.train(3))).mean(0).tolist()
    report = amaxis.export(model, FOLDER / "export")
    assert (report is None) == (RANK == 1)
    dist.barrier()
    lines = [json.loads(line) for line in (FOLDER / "log").read_text().splitlines()]
    assert [line["loss"] for line in lines] == pytest.approx(losses)
    assert all(len(line["health"]) == 2 * 6 * 3 for line in lines)
    assert (FOLDER / "export" / "model.safetensors").exists()
