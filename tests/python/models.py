"""Small models, and a loop that trains them."""

import itertools

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import amaxis

WIDTH = 32
FP8_RECIPES = ["current", "delayed", "rowwise", "block", "mxfp8"]


class FeedForward(nn.Module):
    def __init__(self, width=WIDTH, hidden=48, bias=False):
        super().__init__()
        self.w1 = nn.Linear(width, hidden, bias)
        self.w3 = nn.Linear(width, hidden, bias)
        self.w2 = nn.Linear(hidden, width, bias)

    def forward(self, x):
        return self.w2(nn.functional.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = FeedForward(hidden=hidden)

    def forward(self, x):
        x = x + self.mix(x)
        return x + self.mlp(x)


class Net(nn.Module):
    """Its loss is how far it is from reversing its input."""

    def __init__(self, blocks=2, hidden=48):
        super().__init__()
        self.blocks = nn.ModuleList(Block(hidden) for _ in range(blocks))
        self.head = nn.Linear(WIDTH, WIDTH)
        self.run_block = Net.plainly

    @staticmethod
    def plainly(block, x):
        return block(x)

    def forward(self, x):
        target = x.flip(-1)
        for block in self.blocks:
            x = self.run_block(block, x)
        return (self.head(x) - target).float().square().mean()


def net(recipe="delayed", device="cpu", seed=0, fuse=True, **shape):
    torch.manual_seed(seed)
    model = Net(**shape).to(device)
    return amaxis.convert(model, recipe, fuse=fuse) if recipe else model


def batch(step, device="cpu", rows=16):
    """Later batches are larger, so that delayed scales matter."""
    generator = torch.Generator().manual_seed(step)
    return (torch.randn(rows, WIDTH, generator=generator) * (1 + step % 3)).to(device)


class Run:
    def __init__(self, model, forward=None, data=batch, **hook_options):
        self.model = model
        self.forward = model if forward is None else forward
        self.data = data
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        self.hooks = amaxis.StepHooks(model, **hook_options)
        self.norms = []

    def train(self, steps):
        device = next(self.model.parameters()).device
        losses = []
        for step in range(steps) if isinstance(steps, int) else steps:
            loss = self.forward(self.data(step, device))
            loss.backward()
            self.norms.append(self.hooks.step(self.optimizer, clip=1.0).norm)
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses


def states_of(model):
    """Of the layers that have taken a step."""
    layers = (each for each in model.modules() if isinstance(each, amaxis.nn.Layer))
    return {
        name: state for each in layers for name, state in each.scaling_state().items() if state.step
    }


def relative_error(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


def result_and_gradients(function, inputs):
    result = function()
    generator = torch.Generator().manual_seed(1)
    upstream = torch.randn(result.shape, generator=generator).to(result)
    return [result, *torch.autograd.grad(result, inputs, upstream)]


def assert_same_function(ours, theirs, inputs, tolerance=1e-5):
    pairs = zip(
        result_and_gradients(ours, inputs), result_and_gradients(theirs, inputs), strict=True
    )
    errors = [relative_error(got, expected) for got, expected in pairs]
    assert all(error <= tolerance for error in errors), errors


def memory_in_use(work, device):
    """The bytes that `work` holds of torch's allocator, after each of its requests."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [
        each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    own = [each for each in events if each.device_type().name.lower() == device.type]
    own.sort(key=lambda event: event.start_ns())
    return list(itertools.accumulate(event.nbytes() for event in own))


def leaf(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape).to(device, dtype).requires_grad_()


def llama(device="cpu", attention="eager", family="Llama", **settings):
    import transformers

    sizes = {
        "vocab_size": 96,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "pad_token_id": 0,
        "eos_token_id": None,
        "bos_token_id": None,
    }
    config = getattr(transformers, f"{family}Config")(**sizes | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.to(device)


def tokens(step=0, device="cpu", shape=(2, 12)):
    return torch.randint(1, 96, shape, generator=torch.Generator().manual_seed(step)).to(device)
