"""What the manual shows of the first release's API takes the calls that it took then."""

import re
from pathlib import Path

import pytest
from release import signatures, stored

API = stored.load("api.json")
PAGES = [stored.ROOT / "README.md", *stored.ROOT.glob("docs/*.md")]
CODE = " ".join(re.findall(r"```.*?```|`.*?`", "".join(map(Path.read_text, PAGES)), re.DOTALL))
SHOWN = set(re.findall(r"\w+", CODE))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
NAMED = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
# These defaults now tell an argument that was left out from one that was given. Leaving out the
# first still means False, and leaving out the second could never run a model.
UNSAID = ("use_reentrant", "input")
NEW_DEFAULTS = {("check", repr("sample")): repr("all")}  # CHANGELOG.md has the way back


def broken_calls(before, now):
    """The ways in which a call that fits the parameters `before` could fail to fit those `now`."""
    by_position = [each for each in now if each["kind"] in POSITIONAL]
    by_name = {each["name"]: each for each in now if each["kind"] in NAMED}
    matched = []
    for position, old in enumerate(before):
        name, kind = old["name"], old["kind"]
        if kind in VARIADIC:
            if kind not in (each["kind"] for each in now):
                yield f"*{name} is gone"
            elif kind == "VAR_POSITIONAL" and len(by_position) != position:
                yield f"*{name} starts at another position"
            continue
        at_position = by_position[position] if position < len(by_position) else None
        new = at_position if kind == "POSITIONAL_ONLY" else by_name.get(name)
        matched.append(new)
        if new is None or (kind in POSITIONAL and new is not at_position):
            yield f"{name} is gone or has moved"
        elif "default" in old and name not in UNSAID:
            expected = NEW_DEFAULTS.get((name, old["default"]), old["default"])
            if new.get("default") != expected:
                yield f"{name} no longer defaults to {expected}"
    for new in now:
        if new not in matched and new["kind"] not in VARIADIC and "default" not in new:
            yield f"{new['name']} is new and required"


@pytest.fixture(scope="module")
def public():
    return signatures.public_objects()


@pytest.mark.parametrize("name", [name for name in API if re.split(r"[ .]", name)[-1] in SHOWN])
def test_it_takes_what_it_took(public, name):
    before, value = API[name], public[name]
    # Plan's constructor needs private fields, so only `plan` and `from_state_dict` call it.
    if "parameters" in before and name != "tightfit.Plan":
        assert not list(broken_calls(before["parameters"], signatures.parameters_of(value)))
    if "methods" not in before:
        return
    for method in SHOWN & before["methods"].keys():
        now = signatures.parameters_of(getattr(value, method))
        assert not list(broken_calls(before["methods"][method], now)), method
    attributes = SHOWN & {*before["fields"], *before["properties"]}
    assert attributes <= {*signatures.fields_of(value), *dir(value)}
    if issubclass(value, Exception):  # users catch these by their bases too
        assert set(before["bases"]) <= {base.__name__ for base in value.__mro__}


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, b=0, *, c=2: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_the_comparison_tells_an_extension_from_a_break(function, is_compatible):
    before = signatures.parameters_of(lambda a, b=1, *, c=2: None)
    assert any(broken_calls(before, signatures.parameters_of(function))) != is_compatible
