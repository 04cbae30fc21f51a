"""Keeps the names of moved modules loading, since a pickle names the module of each class."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import NamedTuple

_MOVED = {
    "budget.logits.sites": "logits.sites",
    "budget.schedule": "budget.runtime.instructions",
    "memory.meter": "storage.meter",
    "precision.optimizers": "optim.optimizers",
    "recompute.randomness": "replay.random_streams",
    "replay.randomness": "replay.random_streams",
}
_RENAMED = {
    "budget.report.Point": "Tradeoff",
    "budget.runtime.instructions.Entry": "Instruction",
}


class _Footprint(NamedTuple):
    """A pickled plan holds one of these, and drops it as it is loaded."""

    saved_bytes: int
    held_bytes: int


class _Alias(Loader):
    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix("tightfit.")
        sys.modules[module.__name__] = importlib.import_module(f"tightfit.{_MOVED[old]}")


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for old, new in _RENAMED.items():
            home, _, name = f"tightfit.{old}".rpartition(".")
            if home == module.__name__:
                setattr(module, name, getattr(module, new))
        if module.__name__ == f"tightfit.{_MOVED['budget.schedule']}":
            vars(module)["Footprint"] = _Footprint


class _OldNames(MetaPathFinder):
    """Answers when an old name is imported, so that `import tightfit` itself loads nothing."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "tightfit":
            return None
        if name in _MOVED:
            return ModuleSpec(fullname, _Alias())
        if any(old.startswith(f"{name}.") for old in _MOVED):  # a folder, which may be gone too
            spec = PathFinder.find_spec(fullname, path)
            return spec or ModuleSpec(fullname, None, is_package=True)
        has_renamed = any(old.rpartition(".")[0] == name for old in _RENAMED)
        if has_renamed and (spec := PathFinder.find_spec(fullname, path)):
            spec.loader = _WithOldNames(fullname, str(spec.origin))
            return spec
        return None


def register_old_names() -> None:
    sys.meta_path.insert(0, _OldNames())
