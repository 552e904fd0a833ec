"""Times the Python package: a step of a converted Llama beside torchao's, and a call's host time.

Usage: converted_llama.py [--device cuda] [--float32] [--rounds N] [--small]
Needs the package, transformers and torchao.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers
from peer_job import BF16, Job

import amaxis

#: As in `amaxis bench train_step`: width, hidden size, heads, blocks, batch and length.
SIZES = {
    "cuda": (4096, 12288, 32, 4, 8, 2048),
    "cpu": (256, 768, 4, 4, 8, 256),
    "small": (64, 128, 2, 1, 2, 16),
}
VOCABULARY = 256
TARGETS = {"cuda": 1.1, "cpu": 2.0}
HOST_TARGET_US = 30


def llama(job: Job, attention: str) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=job.sizes["width"],
        intermediate_size=job.sizes["hidden"],
        num_attention_heads=job.sizes["heads"],
        num_hidden_layers=job.sizes["blocks"],
    )
    with job.device:
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def time_step(
    job: Job, model: torch.nn.Module, finish: Callable[[torch.optim.Optimizer], object], casts: bool
) -> float:
    """FP32 weights and fused AdamW. `finish` clips and steps."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    ids = torch.randint(VOCABULARY, (job.sizes["batch"], job.sizes["length"]), device=job.device)

    def step() -> None:
        with torch.autocast(job.device.type, BF16, enabled=casts):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        finish(optimizer)
        optimizer.zero_grad()

    return job.time(step)


def compile_blocks(model: torch.nn.Module) -> None:
    for block in model.model.layers:
        block.compile()


def time_ours(job: Job, casts: bool, recipe: str, attention: str, compiles: bool = False) -> float:
    model = amaxis.convert(llama(job, attention), recipe)
    hooks = amaxis.StepHooks(model)
    if compiles:
        compile_blocks(model)
    return time_step(job, model, lambda optimizer: hooks.step(optimizer, clip=1.0), casts)


def time_torchao(job: Job, casts: bool) -> float:
    """Tensorwise, and like ours without the head. A GPU compiles it, and the CPU emulates it."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model, on_gpu = llama(job, "sdpa"), job.device.type == "cuda"
    convert_to_float8_training(model.model, config=Float8LinearConfig(emulate=not on_gpu))
    if on_gpu:
        compile_blocks(model)

    def finish(optimizer: torch.optim.Optimizer) -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return time_step(job, model, finish, casts)


def added_microseconds(device: torch.device, calls: int) -> tuple[float, float]:
    """By a forward and by a backward call of a Linear of 16, to the time of torch's own."""
    x = torch.randn(16, 16, device=device, requires_grad=True)

    def times_of(layer: torch.nn.Module) -> tuple[float, float]:
        y, began = x, time.perf_counter()
        for _ in range(calls):
            y = layer(y)
        turned = time.perf_counter()
        y.backward(x.detach())
        return 1e6 * (turned - began) / calls, 1e6 * (time.perf_counter() - turned) / calls

    plain, ours = (torch.nn.Linear(16, 16, bias=False, device=device) for _ in range(2))
    torch.nn.init.eye_(plain.weight)
    ours.load_state_dict(plain.state_dict())
    hooks = amaxis.StepHooks(amaxis.convert(ours, "delayed"))
    added = []
    for _ in range(15):
        added.append(
            [own - base for own, base in zip(times_of(ours), times_of(plain), strict=True)]
        )
        hooks.after_step()
    forward, backward = map(statistics.median, zip(*added, strict=True))
    return forward, backward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=TARGETS, default="cpu")
    parser.add_argument("--float32", action="store_true", help="leave out BF16 autocast")
    parser.add_argument("--rounds", type=int, default=1, help="turns of each side")
    parser.add_argument("--small", action="store_true", help="only show that everything runs")
    args = parser.parse_args()
    names = ("width", "hidden", "heads", "blocks", "batch", "length")
    sizes = dict(zip(names, SIZES["small" if args.small else args.device], strict=True))
    job, casts = Job(sizes, 0, torch.device(args.device), args.small, None), not args.float32
    print(f"{amaxis.describe(job.device)}; torch {torch.__version__}; {sizes}", flush=True)

    passes = added_microseconds(job.device, 10 if args.small else 100)
    for name, added in zip(("forward", "backward"), passes, strict=True):
        verdict = "met" if added < HOST_TARGET_US else "missed"
        print(f"a {name} call adds {added:.1f} us; target {HOST_TARGET_US}  {verdict}", flush=True)

    variants = [
        ("delayed", "amaxis", False),
        ("current", "amaxis", False),
        ("delayed", "sdpa", False),
    ]
    variants += [("delayed", "amaxis", True)] if args.device == "cuda" else []
    sides = {}
    for recipe, attention, compiles in variants:
        name = f"{recipe}, {attention} attention{', compiled' if compiles else ''}"
        sides[name] = partial(time_ours, job, casts, recipe, attention, compiles)
    sides["torchao"] = partial(time_torchao, job, casts)
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(args.rounds):
        for name, side in sides.items():
            times[name].append(side())
            print(f"{name:40}{times[name][-1]:10.1f} ms", flush=True)
    ours = {name: statistics.median(each) for name, each in times.items()}
    peer, target = ours.pop("torchao"), TARGETS[args.device]
    for name, ms in ours.items():
        verdict = "met" if peer / ms >= target else "missed"
        print(f"{name:40}{peer / ms:10.2f}x  target {target}x  {verdict}")


if __name__ == "__main__":
    main()
