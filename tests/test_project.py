"""What holds of the project as a whole: its layers, its public names and its examples."""

import ast
import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tightfit
import tightfit.pipeline

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "tightfit"
ORDER = [
    "core",
    "wrapping",
    "formats",
    "storage",
    "replay",
    "recompute",
    "reversible",
    "precision",
    "pipeline",
    "optim",
    "logits",
    "budget",
    "fit",
    "moved",
    "lab",
]
LAB_ONLY = {"hydra", "omegaconf", "wandb", "torchvision", "rich", "matplotlib", "PIL"}
PAGES = [
    path
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in path.read_text()
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")


def test_each_part_imports_only_from_those_before_it():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py", PACKAGE / "api.py"}:
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        allowed = ORDER[: ORDER.index(part) + 1]
        for top, *rest in imports_of(path) if part != "lab" else ():
            assert top not in LAB_ONLY, path
            assert top != "tightfit" or (rest and rest[0] in allowed), path


PUBLIC = {
    name: getattr(package, name)
    for package in (tightfit, tightfit.pipeline)
    for name in package.__all__
}


def test_the_api_page_lists_exactly_the_public_names():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_docstring_describes_its_arguments_and_has_an_example_that_runs(name):
    public = PUBLIC[name]
    is_made_by_users = name not in ("Plan", "Fit", "Packed", "Diagnostics") and "Error" not in name
    for argument in inspect.signature(public).parameters if is_made_by_users else ():
        assert re.search(rf"^ +(\S+, )*\**{argument}(, \S+)*:", public.__doc__, re.MULTILINE), (
            argument
        )
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    results = [runner.run(test) for test in doctest.DocTestFinder().find(public, name, globs={})]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_every_link_in_the_docs_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, (page.name, name, anchor)


def slow_if_it_imports_trainers(page):
    return pytest.param(page, marks=pytest.mark.slow) if page.name == "trainers.md" else page


@pytest.mark.parametrize("page", [*map(slow_if_it_imports_trainers, PAGES)], ids=lambda p: p.name)
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    names = {}
    exec("\n".join(examples), names)
    assert names["tightfit"] is tightfit


def test_fit_is_the_function_even_if_its_folder_was_imported_first():
    code = "import tightfit.fit.fitting, tightfit; assert callable(tightfit.fit)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_pickle_finds_old_names_before_the_library_is_imported():
    code = """if True:
        import pickle
        assert pickle.loads(b"ctightfit.budget.report\\nPoint\\n.").__name__ == "Tradeoff"
        assert pickle.loads(b"ctightfit.memory.meter\\nMeasurement\\n.")
    """
    subprocess.run([sys.executable, "-c", code], check=True)
