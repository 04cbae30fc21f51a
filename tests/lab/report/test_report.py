"""The report, on run folders whose figures are known."""

import csv
import json
import math
import shlex
import shutil
import statistics
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from tightfit.lab.report import cli, layers, plots, reporting
from tightfit.lab.runs.folder import RunFolder
from tightfit.lab.runs.origin import RunOrigin

MIB = 2**20


def write_run(path, status="finished", accuracy=0.5, loss=1.0, overridden=None, **settings):
    """`ckpt` and `precision` are groups, each of which also sets a key of its own."""
    choices = {"ckpt": "none", "precision": "fp32"}
    config = {"seed": 0, "wandb": {"name": path.name}, "optim": {}}
    for key, value in settings.items():
        (choices if key in choices else config if key == "seed" else config["optim"])[key] = value
    config |= {group: {"name": option} for group, option in choices.items()}
    keys = [key if key in (*choices, "seed") else f"optim.{key}" for key in settings]
    folder = RunFolder(path)
    folder.begin(config, RunOrigin(choices, keys if overridden is None else overridden))
    for step in (1, 2):
        folder.append_metrics({"step": step, "train/loss": loss / step, "val/accuracy": accuracy})
    peak = (40 if choices["ckpt"] == "none" else 10) * MIB
    figures = {"memory/step_peak_bytes": peak, "time/step_seconds": 0.1 + config["seed"] / 50}
    folder.write_summary({"status": status, "val/accuracy": accuracy, "train/lr": 1, **figures})


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Gives the Markdown's rows, the CSV's, and the figures, which are not drawn unless asked."""

    def make(draws=False, options=""):
        figures = {}

        def keep(draw, path):
            draw(figures.setdefault(path.name, Figure()))
            return path

        if not draws:
            for module in (plots, reporting, layers):
                monkeypatch.setattr(module, "save_figure", keep)
        monkeypatch.setattr(sys, "argv", ["tightfit-report", str(tmp_path), *shlex.split(options)])
        cli.main()
        lines = (tmp_path / "report" / "table.md").read_text().splitlines()
        rows = [line[2:-2].split(" | ") for line in lines if line.startswith("|")]
        with (tmp_path / "report" / "table.csv").open(encoding="utf-8-sig", newline="") as file:
            return [rows[0], *rows[2:]], list(csv.DictReader(file)), figures

    return make


@pytest.fixture
def grid(tmp_path):
    jobs = [(c, p, s) for c in ("none", "block") for p in ("fp32", "bf8") for s in (0, 1, 2)]
    for number, (ckpt, precision, seed) in enumerate(jobs):
        accuracy, loss = {"fp32": 0.8, "bf8": 0.7}[precision] + seed / 100, len(precision) + seed
        settings = {"ckpt": ckpt, "precision": precision, "seed": seed}
        write_run(tmp_path / str(number), accuracy=accuracy, loss=loss, **settings)


@pytest.mark.usefixtures("grid")
def test_a_row_has_the_mean_and_spread_of_its_seeds(report, tmp_path, capsys):
    table, rows, _ = report(draws=True)
    assert table[0][:3] == ["ckpt", "precision", "Runs"]
    assert table[0][3:] == ["Validation accuracy (%)", "Step peak (MiB)", "Step time (ms)"]
    assert table[1:] == [
        ["none", "fp32", "3 finished", "81.0 ± 1.0", "40.0 ± 0.0", "120 ± 20"],
        ["none", "bf8", "3 finished", "71.0 ± 1.0", "40.0 ± 0.0", "120 ± 20"],
        ["block", "fp32", "3 finished", "81.0 ± 1.0", "10.0 ± 0.0", "120 ± 20"],
        ["block", "bf8", "3 finished", "71.0 ± 1.0", "10.0 ± 0.0", "120 ± 20"],
    ]
    assert float(rows[3]["val/accuracy_std"]) == pytest.approx(0.01)
    assert rows[3]["memory/step_peak_bytes_mean"] == str(10 * MIB)
    assert "71.0 ± 1.0" in capsys.readouterr().out
    for name in plots.NAMES:
        assert (tmp_path / "report" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (tmp_path / "report" / f"{name}.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.usefixtures("grid")
def test_the_plots_show_the_figures(report):
    figures = report()[2]

    def points(name):
        return [tuple(bars.lines[0].get_xydata()[0]) for bars in figures[name].axes[0].containers]

    assert points("memory_time") == [pytest.approx((peak, 120)) for peak in (40, 40, 10, 10)]
    assert [y for _, y in points("accuracy")] == pytest.approx([81, 71, 81, 71])
    assert [round(x) for x, _ in points("accuracy")] == [0, 1, 0, 1]
    losses = figures["curves"].axes[0]
    assert [list(line.get_ydata()) for line in losses.lines] == [[5, 2.5], [4, 2]]
    assert losses.get_title("right") == "Identical for every ckpt"


def test_runs_without_a_result_are_counted_and_not_averaged(report, tmp_path, capsys):
    for seed, status in enumerate(["finished", "diverged", "failed", "running"]):
        write_run(tmp_path / str(seed), status, accuracy=0.9 - seed / 10, seed=seed, lr=0.5)
    write_run(tmp_path / "4", "diverged", loss=math.nan, lr=10)
    write_run(tmp_path / "5", "interrupted", lr=2)
    write_run(tmp_path / "0" / "earlier-1", lr=7)
    write_run(tmp_path / "6", lr=8)
    (tmp_path / "6" / "summary.json").write_text('{"status": "fin')
    write_run(tmp_path / "7", lr=9)
    (tmp_path / "7" / "summary.json").write_text(json.dumps({"format_version": 3}))
    table, rows, _ = report()
    assert table[1:] == [
        ["0.5", "1 finished, 1 diverged, 1 failed, 1 running", "90.0", "40.0 ± 0.0", "110 ± 14"],
        ["2", "1 interrupted", "-", "-", "-"],
        ["10", "1 diverged", "-", "40.0", "100"],
    ]
    assert [row["diverged"] for row in rows] == ["1", "0", "1"]
    errors = capsys.readouterr().err
    assert "summary.json is damaged" in errors
    assert "format version 3" in errors


def test_a_setting_that_was_not_on_the_command_line_is_a_column_too(report, tmp_path):
    write_run(tmp_path / "monday" / "0", lr=0.1, overridden=[])
    write_run(tmp_path / "tuesday" / "0", lr=0.2, overridden=[])
    assert [row[0] for row in report()[0]] == ["optim.lr", "0.1", "0.2"]


def test_null_is_a_value_and_a_repeated_seed_counts_once(
    report, tmp_path, tmp_path_factory, capsys
):
    write_run(tmp_path / "a", accuracy=0.1)
    write_run(tmp_path / "b", accuracy=0.2)
    write_run(tmp_path / "c", "failed")
    write_run(elsewhere := tmp_path_factory.mktemp("elsewhere"), accuracy=0.3, clip=None)
    (tmp_path / "link").symlink_to(elsewhere)
    (tmp_path / "loop").symlink_to(tmp_path)
    (elsewhere / "metrics.jsonl").write_text("damaged\n\n")
    rows = [row[:3] for row in report()[0][1:]]
    assert rows == [["-", "1 finished", "20.0"], ["null", "1 finished", "30.0"]]
    warnings = capsys.readouterr().err
    assert warnings.count("has the config of") == 2
    assert "has damaged lines, from line 1" in warnings


def test_curves_are_called_identical_only_if_all_have_an_equal(report, tmp_path):
    write_run(tmp_path / "0", "diverged", ckpt="none", lr=9)
    write_run(tmp_path / "1", "diverged", ckpt="block", lr=9)
    write_run(tmp_path / "2", ckpt="none", lr=1, loss=3)
    losses = report()[2]["curves"].axes[0]
    assert not losses.get_title("right")
    assert [text.get_text() for text in losses.texts] == [" diverged"] * 2


@pytest.mark.parametrize("draws", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_text_stays_text(report, tmp_path, draws):
    risky = ["=1+1", "+x", "-x", "@x", " =x", "30%", "1e5", "007", "1-2", "TRUE", "'x"]
    plain = ["e5m2", 'a,"b"\nc', "é|[red]$x^{$", "marble", -1.5, 3]
    for number, value in enumerate(risky + plain):
        write_run(tmp_path / str(number), note=value)
    table, rows, _ = report(draws)
    expected = [f"'{text}" for text in risky] + list(map(str, plain))
    assert [row["optim.note"] for row in rows] == expected
    assert len(table) == len(rows) + 1
    assert table[-4][0] == r"é\|[red]\$x^{\$"


@pytest.mark.usefixtures("grid")
def test_a_heat_map_and_its_latex_have_the_means(report, tmp_path):
    figure = report(options="--heatmap ckpt precision --metric val/accuracy")[2]["heatmap"]
    axes = figure.axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["fp32", "bf8"]
    assert axes.images[0].get_array().tolist() == [pytest.approx([81, 71])] * 2
    latex = (tmp_path / "report" / "heatmap.tex").read_text()
    assert r"block & 81.0 $\pm$ 1.0 & 71.0 $\pm$ 1.0 \\" in latex


def test_a_plot_has_the_chosen_axes_and_lines_and_only_the_chosen_runs(report, tmp_path):
    for number, lr in enumerate([0.1, 0.2, 0.4] * 2):
        precision, accuracy = ("fp32", lr) if number < 3 else ("bf8", lr / 2)
        write_run(tmp_path / str(number), accuracy=accuracy, lr=lr, precision=precision)
    axes = report(options="--x lr --lines precision --where lr<0.3")[2]["plot"].axes[0]
    lines = [line.get_xydata().tolist() for line in axes.lines if len(line.get_xdata()) == 2]
    assert lines == [[[0.1, 10], [0.2, 20]], [[0.1, 5], [0.2, 10]]]


def test_text_stays_text_in_latex(report, tmp_path):
    for number, note in enumerate([r"\input{x}", "50% & $a_b$"]):
        write_run(tmp_path / str(number), note=note)
    report()
    latex = (tmp_path / "report" / "table.tex").read_text()
    assert r"\textbackslash{}input\{x\} &" in latex
    assert r"50\% \& \$a\_b\$ &" in latex


@pytest.mark.usefixtures("grid")
@pytest.mark.parametrize(
    ("options", "message"),
    [("--metric val/acuracy", "val/accuracy"), ("--where ckpt=auto", "ckpt=auto")],
)
def test_an_option_that_finds_nothing_is_one_line(report, options, message):
    with pytest.raises(SystemExit, match=message):
        report(options=options)


@pytest.mark.usefixtures("grid")
@pytest.mark.parametrize("condition", ["precision!=pf32", "precision=bf8,fp33"])
def test_a_value_that_no_run_has_gets_a_warning(report, capsys, condition):
    report(options=f"--where {condition} --where seed!=1,2")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(f"no run has precision={condition[-4:]}; it is fp32, bf8")


@pytest.mark.slow
def test_characters_that_the_font_lacks_get_one_warning(report, tmp_path, capsys, recwarn):
    for number, note in enumerate(["猫", "犬"]):
        write_run(tmp_path / str(number), note=note)
    report(draws=True)
    assert capsys.readouterr().err.count("font lacks '犬猫'") == 1
    assert not recwarn


def test_a_run_folder_of_format_version_1_is_reported(report, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "run_version_1", tmp_path, dirs_exist_ok=True)
    assert report()[0] == [["Runs"], ["1 interrupted"]]


@pytest.mark.parametrize(("name", "message"), [(".", "holds no run"), ("none", "is not a folder")])
def test_a_folder_without_runs_is_one_line(tmp_path, monkeypatch, name, message):
    monkeypatch.setattr(sys, "argv", ["tightfit-report", str(tmp_path / name)])
    with pytest.raises(SystemExit, match=message):
        cli.main()
    assert not list(tmp_path.iterdir())


def write_precision(path, loss, seed=0, option="custom", rows=(), **keys):
    unset = dict.fromkeys(["format", "products_only", "weights", "activations"])
    origin = RunOrigin({"precision": option}, ["precision", *(f"precision.{key}" for key in keys)])
    (folder := RunFolder(path)).begin({"seed": seed, "precision": unset | keys}, origin)
    summary = {"status": "finished", "val/loss": loss, "rounded": "products" if keys else "nothing"}
    for row in rows:
        folder.append_metrics(row)
        summary |= row
    folder.write_summary(summary)


NOISE = {0: 0.0, 1: 5.0, 2: -0.5}  # of each seed, which a paired gap must not show
GAPS = {("weights", "int3"): 0.1, ("weights", "int4"): 0.01}
GAPS |= {("activations", "int3"): 0.3, ("activations", "int4"): 0.03}


@pytest.fixture
def roles(tmp_path):
    for seed, noise in NOISE.items():
        write_precision(tmp_path / f"0-{2 - seed}", 1 + noise, seed, "fp32")
        for at, ((role, format), gap) in enumerate(GAPS.items(), start=1):
            loss, keys = 1 + noise + gap * (1 + seed), {"products_only": True, role: format}
            write_precision(tmp_path / f"{at}-{seed}", loss, seed, **keys)


@pytest.mark.usefixtures("roles")
def test_variants_are_named_by_what_differs_or_by_the_user(report):
    table, rows, figures = report(options="--name weights=int3 '$W_3$'")
    names = {"fp32", "$W_3$", "weights=int4", "activations=int3", "activations=int4"}
    assert {tick.get_text() for tick in figures["accuracy"].axes[0].get_xticklabels()} == names
    assert table[0][:2] == ["precision", "Runs"]
    assert {row[0].replace("\\", "") for row in table[1:]} == names
    assert {row["precision.weights"] for row in rows} == {"null", "int3", "int4"}
    with pytest.raises(SystemExit, match="two variants would have one name"):
        report(options="--name weights=int3 fp32")
    with pytest.raises(SystemExit, match="nothing is called 'int5'; there are fp32; "):
        report(options="--name int5 x")


@pytest.mark.usefixtures("roles")
def test_a_role_is_an_axis_and_a_baseline_gives_gaps_paired_by_seed(report):
    table, rows, figures = report(options="--x role --lines format --baseline precision=fp32")
    error = statistics.stdev([0.1, 0.2, 0.3]) / math.sqrt(3)
    assert [row[-1] for row in table[:3]] == [
        "Gap in validation loss",
        "-",
        f"+0.2000 ± {error:.4f}",
    ]
    assert float(rows[1]["gap/val/loss_se"]) == pytest.approx(error)
    (axes,) = figures["plot"].axes
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["weights", "activations"]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["int3", "int4"]
    lines = [list(bars.lines[0].get_ydata()) for bars in axes.containers]
    assert lines == [pytest.approx([0.2, 0.6]), pytest.approx([0.02, 0.06])]


def test_a_key_that_the_sweep_left_out_of_one_job_is_no_column(report, tmp_path):
    write_run(tmp_path / "0", precision="fp32")
    write_run(tmp_path / "1", precision="bf8", only_with_bf8=25)
    assert report()[0][0][:2] == ["precision", "Runs"]


def test_each_row_is_compared_with_the_baseline_that_is_like_it(report, tmp_path):
    jobs = [("fp32", 1, 0.5), ("fp32", 2, 0.8), ("bf8", 1, 0.4), ("bf8", 2, 0.6)]
    for number, (precision, lr, accuracy) in enumerate(jobs):
        write_run(tmp_path / str(number), accuracy=accuracy, precision=precision, lr=lr)
    table = report(options="--baseline precision=fp32 --metric val/accuracy")[0]
    assert [row[-1] for row in table[1:]] == ["-", "-", "-10.00", "-20.00"]


def test_diagnostics_are_drawn_by_layer_and_step_with_the_first_break(report, tmp_path):
    def row(step, overflow):
        values = {
            "stem/weight/error": 0.01,
            "stem/input/error": 0.05,
            "head/input/overflow": overflow,
        }
        return {"step": step} | {f"diagnostics/{key}": x for key, x in values.items()}

    write_precision(
        tmp_path / "0", 1, rows=[row(5, 0.01), row(10, 0.25), row(11, 1)], format="e4m3"
    )
    overflow, _, error, _ = report()[2]["0"].axes
    assert [tick.get_text() for tick in overflow.get_yticklabels()] == ["stem", "head"]
    assert overflow.images[0].get_array().tolist() == [[None] * 3, [1, 25, 100]]
    assert error.images[0].get_array().tolist()[0] == [5, 5, 5]
    text = (tmp_path / "report" / "diagnostics.md").read_text()
    assert "step 10, input of head: 25% overflow" in text


@pytest.mark.slow
@pytest.mark.usefixtures("grid")
def test_wandb_gets_the_figures_and_the_table(report, tmp_path):
    report(draws=True, options="--wandb")
    (media,) = tmp_path.glob("report/wandb/offline-run-*/files/media")
    assert len([*media.rglob("*.png")]) == len(plots.NAMES)
    (table,) = media.rglob("*.table.json")
    assert json.loads(table.read_text())["data"][0][:3] == ["none", "fp32", "3 finished"]
