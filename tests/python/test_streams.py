import pytest
import torch
from conftest import needs_gpu
from models import Run, batch, net

pytestmark = needs_gpu


def delay():
    """Keeps the current stream busy, so that work on another that does not wait would overtake."""
    torch.cuda._sleep(20_000_000)


def test_cuda_steps_on_alternating_streams_equal_those_on_one():
    run = Run(net(device="cuda"))
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    previous, losses = torch.cuda.current_stream(), []
    for step in range(6):
        stream = streams[step % 2]
        stream.wait_stream(previous)  # for the parameters, which are the loop's own
        with torch.cuda.stream(stream):
            delay()
            losses += run.train([step])
        previous = stream
    assert losses == Run(net(device="cuda")).train(6)


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_cuda_a_second_stream_waits_for_the_firsts_weight_cast(recipe):
    layer, x = net(recipe, "cuda").blocks[0].mlp, batch(0, "cuda")
    expected = net(recipe, "cuda").blocks[0].mlp(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay()
        first = layer(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        second = layer(x)
    torch.cuda.synchronize()
    assert torch.equal(first, expected) and torch.equal(second, expected)
