"""Train networks in less memory and fewer bits.

A saving is exact, or lossy because you asked, or an error that names the cause.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tightfit.moved import register_old_names

if TYPE_CHECKING:
    from tightfit.api import *  # noqa: F403
else:
    # Python binds a folder's name here when it first imports the folder. Once that has happened,
    # the name is free for the function `fit`.
    import_module("tightfit.fit")
    del globals()["fit"]

    def __getattr__(name: str) -> Any:
        """Imports the library on first use, so that the lab's commands need not wait for torch."""
        if name == "__all__" or not name.startswith("_"):
            api = import_module("tightfit.api")
            globals().update({each: getattr(api, each) for each in (*api.__all__, "__all__")})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})


register_old_names()
