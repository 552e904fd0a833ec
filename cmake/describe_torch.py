"""Prints, as JSON, what the build of the Python package needs to know of torch."""

import json
import os
import re
import sys

import torch

WITHOUT_A_GPU = ["80-real", "90a-real", "90-virtual"]


def capabilities() -> set[int]:
    """Those that TORCH_CUDA_ARCH_LIST names, or else this machine's, such as 89."""
    named = re.findall(r"(\d+)\.(\d)", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    present = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return {10 * int(major) + int(minor) for major, minor in named or present}


def architecture(capability: int) -> str:
    return "90a-real" if capability == 90 else f"{capability}-real"


if torch.__version__ < "2.11.0a0":
    sys.exit(f"torch is version {torch.__version__}")
supported = [architecture(capability) for capability in sorted(capabilities()) if capability >= 80]
facts = {
    "folder": os.path.dirname(torch.__file__),
    "version": torch.__version__,
    "has_cuda": torch.version.cuda is not None,
    "architectures": ";".join(supported or WITHOUT_A_GPU),
}
print(json.dumps(facts))
