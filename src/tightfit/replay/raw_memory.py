"""Reads the host's memory directly, where the usual way is too slow or there is none."""

from __future__ import annotations

import ctypes

_HEADER = object.__basicsize__  # the count of references, and the class

read_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
"""Takes an address and a size."""


def fields_of(value: object) -> bytes:
    """The C structure of a Python object. Of memory that it points to, this has the address."""
    return read_bytes(id(value) + _HEADER, type(value).__basicsize__ - _HEADER)  # type: ignore[no-any-return]
