"""FP8 training for PyTorch models. See docs/python.md."""

import warnings
from importlib.util import find_spec

from . import _torch_version  # noqa: F401 (it must come before the extension)

# isort: split
from . import functional, nn
from ._build import VERSION
from ._C import Error, describe
from ._convert import convert, revert
from ._export import ExportReport, export
from ._hooks import StepHooks, StepResult
from ._plans import PagedPlan, SequencePlan
from ._recipe import Recipe

__version__ = VERSION
__all__ = [
    "Error",
    "ExportReport",
    "PagedPlan",
    "Recipe",
    "SequencePlan",
    "StepHooks",
    "StepResult",
    "convert",
    "describe",
    "export",
    "functional",
    "nn",
    "revert",
]

if find_spec("transformers") is not None:
    try:
        from . import _transformers_attention  # noqa: F401 (it registers "amaxis")
    except ImportError as error:  # an old version, which need not stop the rest
        warnings.warn(
            f"amaxis: its attention is not registered with transformers: {error}", stacklevel=2
        )
