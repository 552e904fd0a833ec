"""Attention and whole training steps in PyTorch and transformers."""

import torch
from peer_job import BF16, Job, Peers
from torch.nn.attention import SDPBackend, sdpa_kernel


def sdpa(job: Job, backend: SDPBackend, backward: bool = True) -> float:
    q, k, v, dout = (job.random("batch", "heads", "tokens", "size") for _ in range(4))
    inputs = [tensor.requires_grad_(backward) for tensor in (q, k, v)]

    def step() -> None:
        out = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
        if backward:
            torch.autograd.grad(out, inputs, dout)

    with sdpa_kernel(backend):
        return job.time(step)


def llama_step(job: Job) -> float:
    """The trainer's model: FP32 weights under BF16 autocast, clipping, and fused AdamW."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=256,
        hidden_size=job.sizes["width"],
        intermediate_size=3 * job.sizes["width"],
        num_hidden_layers=job.sizes["blocks"],
        num_attention_heads=job.sizes["heads"],
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(job.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    tokens = torch.randint(256, (job.sizes["batch"], job.sizes["length"]), device=job.device)

    def step() -> None:
        with torch.autocast(job.device.type, BF16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return job.time(step)


PEERS: Peers = {
    "SDPA": lambda job: sdpa(job, SDPBackend.FLASH_ATTENTION),
    "flash SDPA": lambda job: sdpa(job, SDPBackend.FLASH_ATTENTION),
    "flash SDPA forward": lambda job: sdpa(job, SDPBackend.FLASH_ATTENTION, backward=False),
    "cuDNN SDPA": lambda job: sdpa(job, SDPBackend.CUDNN_ATTENTION),
    "transformers' Llama": llama_step,
}
