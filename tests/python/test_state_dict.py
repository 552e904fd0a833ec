import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from models import FeedForward, Run, batch, net, states_of

import amaxis

FIXTURE = Path(__file__).parent.parent / "fixtures" / "state_dict_v1.safetensors"


def through_torch_save(source, target, folder):
    torch.save(source.state_dict(), folder / "model.pt")
    target.load_state_dict(torch.load(folder / "model.pt", weights_only=True))


def through_assignment(source, target, folder):
    target.load_state_dict(copy.deepcopy(source.state_dict()), assign=True)


def through_safetensors(source, target, folder):
    safetensors.torch.save_file(source.state_dict(), folder / "model.safetensors")
    target.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))


def through_save_model(source, target, folder):
    safetensors.torch.save_model(source, folder / "model.safetensors")
    safetensors.torch.load_model(target, folder / "model.safetensors")


def through_shards(source, target, folder):
    for key, tensor in source.state_dict().items():
        target.load_state_dict({key: tensor}, strict=False)


def through_dcp_in_place(source, target, folder):
    dcp.save(source.state_dict(), checkpoint_id=folder)
    entries = target.state_dict()
    dcp.load(entries, checkpoint_id=folder)
    return entries


def through_dcp(source, target, folder):
    target.load_state_dict(through_dcp_in_place(source, target, folder))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "transfer",
    [
        through_torch_save,
        through_assignment,
        through_safetensors,
        through_save_model,
        through_shards,
        through_dcp,
        through_dcp_in_place,
    ],
)
@pytest.mark.parametrize("has_trained", [False, True])
def test_a_resumed_run_is_bit_identical(transfer, has_trained, device, tmp_path):
    first = Run(net(device=device))
    first.train(4)
    second = Run(net(device=device, seed=1))
    second.train(2 if has_trained else 0)
    transfer(first.model, second.model, tmp_path)
    second.optimizer = torch.optim.AdamW(second.model.parameters())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    assert second.train(range(4, 8)) == first.train(range(4, 8))
    assert states_of(second.model) == states_of(first.model)


def test_a_plain_state_dict_loads_strictly_and_starts_the_scales_afresh(device):
    run = Run(net(device=device, seed=1))
    run.train(3)
    run.model.load_state_dict(net(None).state_dict(), strict=True)
    assert not states_of(run.model)
    assert Run(run.model).train(3) == Run(net(device=device)).train(3)


def test_a_plain_model_loads_a_converted_one():
    run = Run(net())
    run.train(2)
    plain = net(None, seed=1)
    missing, unexpected = plain.load_state_dict(run.model.state_dict(), strict=False)
    assert not missing and all(key.endswith("._extra_state") for key in unexpected)
    assert all(map(torch.equal, plain.parameters(), run.model.parameters()))


def test_a_load_of_other_layers_leaves_the_state():
    run = Run(net())
    run.train(2)
    before = states_of(run.model)
    run.model.load_state_dict({"head.bias": torch.zeros(32)}, strict=False)
    assert states_of(run.model) == before


def test_a_state_follows_its_key_and_not_its_layers_name():
    run = Run(net())
    run.train(2)
    first, second = run.model.blocks
    second.load_state_dict(first.state_dict())
    states = states_of(run.model)
    assert states["blocks.1.mlp.gate_up_proj"] == states["blocks.0.mlp.gate_up_proj"]
    assert second(batch(0)).equal(first(batch(0)))


def test_a_state_has_one_size_whatever_the_recipe():
    run = Run(net("delayed"))
    run.train(2)
    other = net({"scaling": "current", "amax_history_len": 32, "margin": 1})
    sizes = [[each.shape for each in model.state_dict().values()] for model in (run.model, other)]
    assert sizes[0] == sizes[1]
    other.load_state_dict(run.model.state_dict())
    assert {state.step for state in states_of(other).values()} == {2}


def test_a_damaged_state_is_refused_by_its_key():
    run = Run(net())
    run.train(2)
    before = states_of(run.model)
    entries = copy.deepcopy(run.model.state_dict())
    entries["blocks.1.mix._extra_state"][-3] ^= 1
    with pytest.raises(RuntimeError, match=r"blocks\.1\.mix\._extra_state.*checksum"):
        run.model.load_state_dict(entries)
    assert states_of(run.model) == before


def test_the_first_format_still_opens():
    """A FeedForward(8, 8) after three steps under delayed scaling."""
    saved = safetensors.torch.load_file(FIXTURE)
    mlp = amaxis.convert(FeedForward(8, 8), "delayed")
    assert {key: each.shape for key, each in mlp.state_dict().items()} == {
        key: each.shape for key, each in saved.items()
    }
    mlp.load_state_dict(saved)
    for state in mlp.scaling_state().values():
        assert state.step == 3 and all(state.primed.values())
    assert mlp.scaling_state()["fusedmlp.gate_up_proj"].scales["input"] == pytest.approx(3 / 448)
