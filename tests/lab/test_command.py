"""The real command line, in processes of its own."""

import http.server
import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import threading
import venv
from pathlib import Path

import forked
import pytest
from wandb_log import wandb_records

ROOT = Path(__file__).parents[2]
QUICK = ["model=convnet", "train.max_steps=2"]


def command(*arguments, cwd, program=(sys.executable, ROOT / "train.py"), **environment):
    variables = {k: v for k, v in {**os.environ, **environment}.items() if v is not None}
    return subprocess.run(
        [*program, *arguments], cwd=cwd, env=variables, stdin=subprocess.DEVNULL,
        capture_output=True, text=True, timeout=300,
    )  # fmt: skip


def as_dict(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_a_sweep_gives_a_folder_and_a_wandb_run_for_each_job(tmp_path):
    done = command("-m", "ckpt=none,sequential", "precision=fp32,bf8", *QUICK, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("wandb sync") == done.stdout.count("validation accuracy") == 4

    runs = {}
    for summary in tmp_path.glob("outputs/*/*/*/summary.json"):
        (log,) = summary.parent.glob("wandb/offline-run-*/*.wandb")
        records = list(wandb_records(log))
        (run,) = [record.run for record in records if record.HasField("run")]
        config = as_dict(run.config.update)
        runs[run.run_id] = config["ckpt"]["name"], config["precision"]["format"]

        history = [as_dict(record.history.item) for record in records if record.HasField("history")]
        rows = map(json.loads, summary.with_name("metrics.jsonl").read_text().splitlines())
        for row, logged in zip(rows, history, strict=True):
            assert row.items() <= logged.items()
        final = as_dict(item for record in records for item in record.summary.update)
        assert json.loads(summary.read_text()).items() - final.items() == {("format_version", 2)}
    assert len(runs) == 4
    assert set(runs.values()) == {(c, p) for c in ("none", "sequential") for p in (None, "bf8")}


@pytest.mark.parametrize("key", [None, "0" * 40])
@pytest.mark.slow
def test_wandb_falls_back_to_offline(tmp_path, key):
    requests = []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.path)
            self.send_error(401)

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            done = command(
                *QUICK, cwd=tmp_path, HOME=str(tmp_path), NETRC=None, WANDB_MODE=None,
                WANDB_API_KEY=key, WANDB_BASE_URL=f"http://127.0.0.1:{server.server_port}",
                WANDB_SERVICE=None,  # an earlier test's service would outlive the failed attempt
            )  # fmt: skip
        finally:
            server.shutdown()
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("wandb sync") == 1
    assert ("not logged in" in done.stdout) == (key is None)
    assert ("/graphql" in requests) == (key is not None)  # it tries only when logged in


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("precision=bf9", "unknown precision 'bf9' (did you mean bf8"),
        ("train.batchsize=8", "did you mean train.batch_size"),
        ("ckpt.segments=2", "needs ckpt=sequential"),
        ("precision=fp8 precision.history=99999999999", "precision.history: "),
        ("seed=${nowhere}", "seed: Interpolation key"),
        ("seed=1,2", "seed=1,2"),
    ],
)
def test_a_bad_value_is_one_line_and_a_failure(tmp_path, argument, message):
    done = forked.command(argument, cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert message in line


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_runs_installed_outside_the_checkout(tmp_path, source):
    project, environment = tmp_path / "project", tmp_path / "environment"
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    # A new environment that borrows our dependencies, but not the checkout.
    venv.create(environment)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    pip = [environment / "bin" / "python", "-m", "pip"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]

    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, project], cwd=tmp_path, check=True)
        (target,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
            subprocess.run([*git, *arguments], cwd=project, check=True)
        target = f"git+file://{project}"
    subprocess.run([*pip, "install", "--ignore-installed", *offline, target], check=True)
    shutil.rmtree(project)

    program = [environment / "bin" / "tightfit-train"]
    done = command(
        "ckpt=sequential", "precision=bf8", "train.max_steps=1", cwd=tmp_path, program=program
    )
    assert done.returncode == 0, done.stderr
    (record,) = tmp_path.glob("outputs/*/*/.hydra/hydra.yaml")
    assert str(packages / "tightfit" / "conf") in record.read_text()
    if source == "wheel":
        done = command("outputs", cwd=tmp_path, program=[environment / "bin" / "tightfit-report"])
        assert "1 finished" in done.stdout, done.stderr


def lab_says(*arguments, cwd):
    done = command(*arguments, cwd=cwd)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.slow
def test_a_path_with_brackets_gets_the_quotes_that_work(tmp_path):
    (tmp_path / "my data (2)").write_text("the quick brown fox " * 20)
    tiny = [
        "model=gpt",
        "model.depth=1",
        "data.context=8",
        "train.batch_size=4",
        "train.max_steps=1",
    ]
    line = lab_says(*tiny, "data.path=my data (2)", cwd=tmp_path)
    (quoted,) = shlex.split(line.rpartition(": ")[2])
    assert command(*tiny, quoted, "wandb.mode=disabled", cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_a_tab_in_a_config_is_one_line_with_its_place(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [config, _self_]\ntrain:\n\tepochs: 2\n")
    line = lab_says("--config-dir", ".", "--config-name", "mine", cwd=tmp_path)
    assert re.search(r"mine\.yaml.*line 3.*tab", line)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("# café\ndefaults: [config, _self_]".encode("cp1252"), "is not UTF-8"),
        ("defaults: [config, _self_]".encode("utf-16"), "is not UTF-8"),
        (b"train: {epochs: 1}", "add `defaults: [config, _self_]`"),
        (b"defaults: [config, _self_]\nmodel: convnet", "`- override /model: convnet`"),
    ],
    ids=["cp1252", "utf-16", "no defaults", "group as a key"],
)
def test_a_slip_in_a_config_is_one_line_with_the_cure(tmp_path, content, advice):
    (tmp_path / "mine.yaml").write_bytes(content)
    line = lab_says("--config-dir", ".", "--config-name", "mine", "seed=1", cwd=tmp_path)
    assert "mine.yaml" in line
    assert advice in line


@pytest.mark.slow
def test_the_help_says_what_the_command_does(tmp_path):
    text = command("--help", cwd=tmp_path).stdout
    assert "powered by" not in text.partition("\n")[0]
    assert "evaluate=" in text


@pytest.mark.slow
def test_wandb_tells_a_sweeps_jobs_apart(tmp_path):
    done = command("-m", *QUICK, "seed=3,4", "wandb.tags=[a,b]", "hydra.sweep.dir=s", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    logs = sorted(tmp_path.glob("s/*/wandb/offline-run-*/*.wandb"))
    runs = [next(r.run for r in wandb_records(log) if r.HasField("run")) for log in logs]
    assert [run.display_name for run in runs] == ["0: seed=3", "1: seed=4"]
    assert runs[0].run_group == runs[1].run_group != ""
    assert list(runs[0].tags) == ["a", "b"]
    assert "torch" in json.dumps(as_dict(runs[0].config.update)["environment"])


@pytest.mark.parametrize(
    ("module", "argument", "answer"),
    [
        ("cli", "--help", "evaluate="),
        ("cli", "train.batchsize=8", "did you mean train.batch_size"),
        ("report.cli", "run", "1 interrupted"),
    ],
)
def test_a_command_that_trains_nothing_does_not_import_torch(tmp_path, module, argument, answer):
    shutil.copytree(ROOT / "tests" / "lab" / "run_version_1", tmp_path / "run")
    code = f"import sys; sys.modules['torch'] = None; import tightfit.lab.{module} as m; m.main()"
    done = command(argument, cwd=tmp_path, program=(sys.executable, "-c", code))
    assert answer in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("overrides", ["", "precision=bf8", "precision=bf8 optim.clip=1"])
def test_measuring_memory_draws_no_warning_from_torchs_profiler(tmp_path, overrides):
    done = command(*overrides.split(), "train.max_steps=3", "wandb.mode=disabled", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Memory block of unknown size" not in done.stderr
