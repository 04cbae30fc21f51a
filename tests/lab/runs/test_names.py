"""A run is called what it is, and makes no folder that was meant as a yes or a no."""

from pathlib import Path

import pytest

from tightfit.lab.errors import UsageError
from tightfit.lab.report.runs import Run

pytestmark = pytest.mark.usefixtures("write_module")
RUN = "model=convnet train.batch_size=8 train.max_steps=1"


@pytest.mark.parametrize(
    ("overrides", "option", "heading"),
    [
        ("precision=fp32", "fp32", "precision=fp32:"),
        ("precision=fp32 precision.weights=int4", "custom", "custom precision.weights=int4:"),
        ("precision.autocast=bf16", "custom", "custom precision.autocast=bf16:"),
        ("precision=bf8 precision.weights=e4m3", "bf8", "bf8 precision.weights=e4m3:"),
    ],
)
def test_the_heading_and_the_report_have_the_true_precision(
    start, capsys, overrides, option, heading
):
    folder = start(f"{RUN} {overrides}")
    assert heading in capsys.readouterr().out.splitlines()[0]
    assert Run.read(folder).settings["precision"] == option


@pytest.mark.parametrize(
    "overrides", ["fit ckpt.offload=true", "fit ckpt.offload=none", "offload ckpt.directory=false"]
)
def test_a_yes_or_a_no_is_no_folder(start, overrides):
    with pytest.raises(UsageError, match="a folder or null, not"):
        start(f"{RUN} ckpt={overrides}")
    assert sorted(path.name for path in Path().iterdir()) == ["run", "text.txt"]
