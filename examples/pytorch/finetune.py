"""Fine-tunes a Hugging Face model in FP8: torchrun --nproc-per-node 2 finetune.py TEXT OUTPUT"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import amaxis

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="UTF-8 text to learn")
parser.add_argument("output", type=Path, help="a new folder, for the report and the model")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--recipe", default="delayed")
for flag, default in {"--steps": 20, "--batch": 1, "--length": 128, "--lr": 1e-4}.items():
    parser.add_argument(flag, type=type(default), default=default)
args = parser.parse_args()

dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
tokenizer = AutoTokenizer.from_pretrained(args.model)
ids = tokenizer(args.text.read_text("utf-8-sig"), return_tensors="pt", verbose=False).input_ids[0]
shape = (args.steps, ranks, args.batch, args.length)
if len(ids) < torch.Size(shape).numel() or (args.output / "fp8").exists():
    parser.error(f"expected a text of {torch.Size(shape).numel()} tokens or more, and a new folder")
args.output.mkdir(parents=True, exist_ok=True)

model = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="amaxis")
amaxis.convert(model.float().train(), args.recipe)
for module in *model.model.layers, model:
    fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
hooks = amaxis.StepHooks(model)
hooks.log_to(log := args.output / "log.jsonl", health_every=5)

for step, batch in enumerate(ids[: torch.Size(shape).numel()].view(shape)[:, rank], start=1):
    loss = model(input_ids=batch, labels=batch, use_cache=False).loss
    loss.backward()
    hooks.step(optimizer, clip=1.0)
    optimizer.zero_grad()
    print(f"rank {rank}, step {step}: loss {loss.item():.4f}")

amaxis.export(model, args.output / "fp8")
if rank == 0:
    tokenizer.save_pretrained(args.output / "fp8")
    command = shutil.which("amaxis") or Path(sys.executable).with_name("amaxis")
    subprocess.check_call([command, "report", log, "--output", args.output / "report.html"])
dist.destroy_process_group()
