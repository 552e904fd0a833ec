"""PyTorch's side of peers.py: reads jobs as JSON, and prints a JSON list of their milliseconds."""

import json
import sys
import traceback

import delta_peers
import fp8_peers
import model_peers
import torch
from peer_job import Job

PEERS = fp8_peers.PEERS | model_peers.PEERS | delta_peers.PEERS


def time_peer(peer: str, job: Job) -> float | None:
    """None if it cannot run here, as FP8 products cannot on an A100. The others still count."""
    try:
        return PEERS[peer](job)
    except Exception:
        print(f"{peer} did not run:\n{traceback.format_exc(limit=-2)}", file=sys.stderr)
        return None


def main() -> None:
    request = json.load(sys.stdin)
    device = torch.device(request["device"])
    torch.set_num_threads(request["threads"])
    torch.zeros(1, device=device)  # a device that PyTorch cannot use is an error
    print(f"peer: PyTorch {torch.__version__} on {device}", file=sys.stderr)
    times = [
        time_peer(job["peer"], Job(job["sizes"], job["bytes"], device, request["small"]))
        for job in request["jobs"]
    ]
    print(json.dumps(times))


if __name__ == "__main__":
    main()
