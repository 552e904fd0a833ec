import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import WIDTH, Run, batch, memory_in_use, net, states_of
from sharding import gathered_types, sharded
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """Runs the tests of two_ranks/, and gives the folder that they write to."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-x",
        "-q",
        "-p",
        "no:cacheprovider",
        HERE / "two_ranks",
    ]
    settings = {
        "AMAXIS_TEST_STORE": str(folder),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    ranks = []
    for rank in "01":
        with (folder / f"output{rank}").open("w") as output:
            env = os.environ | settings | {"RANK": rank}
            ranks.append(subprocess.Popen(command, env=env, stdout=output, stderr=output))
    statuses = [rank.wait() for rank in ranks]
    assert statuses == [0, 0], "".join((folder / f"output{rank}").read_text() for rank in "01")
    return folder


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_a_checkpoint_of_two_ranks_loads_on_one(two_ranks, engine):
    model = net(seed=1, hidden=47)
    entries = get_model_state_dict(model)
    dcp.load(entries, checkpoint_id=two_ranks / engine)
    set_model_state_dict(model, entries)
    expected = torch.load(two_ranks / f"{engine}.pt", weights_only=False)
    assert states_of(model) == expected["states"]
    assert all(map(torch.equal, model.parameters(), expected["parameters"]))
    # Delayed scales do not depend on the batch, so the whole batch has the two halves' mean loss.
    assert Run(model).train([4]) == pytest.approx(expected["next_loss"], rel=1e-5)


@pytest.fixture
def one_rank(device, tmp_path):
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_one_rank_gathers_in_fp8(one_rank, device):
    """A single GPU can at least run FSDP2's streams and NCCL."""
    fp8 = Run(sharded(net(device=device)))
    types = gathered_types(fp8.model)
    assert fp8.train(4) == Run(sharded(net(device=device)), fp8_gather=False).train(4)
    assert types == {torch.float8_e4m3fn}


def test_a_sharded_layer_keeps_no_cast_of_its_weight(one_rank, device):
    def bytes_kept(model):
        with torch.no_grad():
            return memory_in_use(lambda: model(batch(0, device)), device)[-1]

    one_cast = 4096 * WIDTH
    assert bytes_kept(net(device=device, hidden=4096)) > 6 * one_cast
    model = sharded(net(device=device, hidden=4096), dtype=None, reshard_after_forward=True)
    assert bytes_kept(model) < one_cast
