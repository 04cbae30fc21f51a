"""The Hydra lab: models, data and the training loop behind `train.py`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tightfit.lab.export.packed_file import load_packed
    from tightfit.lab.parts.callbacks import Step
    from tightfit.lab.trained import load_model

__all__ = ["Step", "load_model", "load_packed"]
_HOMES = {"Step": "parts.callbacks", "load_model": "trained", "load_packed": "export.packed_file"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the lab's models can be imported without Hydra."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
