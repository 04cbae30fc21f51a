import pytest

from tightfit.pipeline import copies


@pytest.fixture(params=["never", "except_last", "always"])
def checkpoint(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["one device", "copying"])
def copying(request, monkeypatch):
    """Makes the CPU count as another device at every cut, so that the copying nodes run."""
    if request.param:
        monkeypatch.setattr(copies, "is_on", lambda *_: False)
    return request.param
