"""Refuses another torch than the extension's, which could crash or fail on some symbol."""

import torch

from ._build import TORCH_VERSION

if torch.__version__.partition("+")[0] != TORCH_VERSION.partition("+")[0]:
    raise ImportError(
        f"amaxis was built for torch {TORCH_VERSION}, but this is torch {torch.__version__}. "
        "Install that torch, or build amaxis for this one, from its folder or its git URL:\n"
        "  pip install scikit-build-core\n"
        "  pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall SOURCE"
    )
