"""Makes the fixtures of these tests with a release's own code.

    git worktree add ../release 3a06e8f  # or another commit in RELEASES
    python tests/release/make_fixtures.py ../release

Run it only to add a fixture. What exists stands for what users have stored, and is never replaced.
"""

import argparse
import contextlib
import io
import itertools
import json
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import torch

HERE = Path(__file__).resolve().parent


def as_json(value):
    return json.dumps(value, indent=1).encode()


def as_pickle(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def optimizer_fixtures(name, optimizer):
    from release import programs

    weights = programs.update(optimizer, seeds=[1, 2])
    yield f"optimizers/{name}.pt", as_pickle(optimizer)
    yield f"optimizers/{name}.state_dict.pt", as_pickle((weights, optimizer.state_dict()))
    yield f"optimizers/{name}.next_steps.pt", as_pickle(programs.update(optimizer, [3, 4]))


def library_fixtures():
    from release import programs, signatures

    import tightfit

    public = signatures.public_objects().items()
    yield "api.json", as_json({name: signatures.describe(name, value) for name, value in public})

    for name in programs.MODELS:
        model = programs.used_model(name)
        yield f"models/{name}.pt", as_pickle(model)
        yield f"models/{name}.next_step.pt", as_pickle(programs.step(model).float())
    for name, (build, _) in programs.lab_models().items():
        yield f"lab_models/{name}.pt", as_pickle(build().to("meta"))  # the weights would be large

    for name in programs.OPTIMIZERS:
        yield from optimizer_fixtures(name, programs.new_optimizer(name))

    for name, lossy in (("exact", None), ("lossy", "int8")):
        plan = tightfit.plan(programs.planned_step()[1], "70%", lossy, repeatable=True)
        yield f"plans/{name}.json", as_json(plan.state_dict())
        yield f"plans/{name}.pt", as_pickle(plan)

    for format in programs.PACKED_FORMATS:
        packed = tightfit.pack(programs.tensor_to_pack(), format)
        yield f"packed/{format}.pt", as_pickle((packed, packed.unpack(), packed.nbytes))
    options = {name: tightfit.CheckpointOptions(**each) for name, each in programs.OPTIONS.items()}
    yield "options.pt", as_pickle(options)
    yield "recipe.pt", as_pickle(programs.recipe_with_history())
    yield "random_streams.pt", as_pickle(programs.used_random_streams())


def config_fixtures(checkout, scratch):
    from release import commands

    files = sorted(checkout.glob("conf/*/*.yaml"))
    choices = [f"{path.parent.name}={path.stem}" for path in files]
    yield "defaults.json", as_json(commands.composed(checkout, choices))

    for name, line in commands.RUNS.items():
        words = f"{commands.QUICK} {line} hydra.run.dir={name}".split()
        commands.run_command(
            checkout, "tightfit-train", words, scratch, name in commands.UNDER_TORCHRUN
        )
        for file in ("config.yaml", "origin.json", "metrics.jsonl"):
            yield f"runs/{name}/{file}", (scratch / name / file).read_bytes()


@contextlib.contextmanager
def interrupted_in(number):
    """Ctrl-C arrives in that step of the process."""
    from tightfit.lab.train.trainer import Trainer

    method = "step" if hasattr(Trainer, "step") else "update"  # the releases have the first
    steps, step = itertools.count(1), getattr(Trainer, method)

    def counted(*arguments):
        if next(steps) == number:
            signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    with mock.patch.object(Trainer, method, counted), contextlib.suppress(SystemExit):
        yield


def sweep_fixtures(checkout, scratch):
    """A sweep that Ctrl-C stopped in its second job, and that job's metrics had it gone on."""
    from release import commands

    words = [*commands.SWEEP.split(), "seed=0,1"]
    with interrupted_in(6):
        commands.run_command(checkout, "tightfit-train", words, scratch)
    for path in sorted(path for path in scratch.glob("sweep/**/*") if path.is_file()):
        yield path.relative_to(scratch).as_posix(), path.read_bytes()
    commands.run_command(checkout, "tightfit-train", words, scratch)
    yield "finished_job/metrics.jsonl", (scratch / "sweep/1/metrics.jsonl").read_bytes()


def first_release(checkout, scratch):
    yield from library_fixtures()
    yield from config_fixtures(checkout, scratch)
    yield from sweep_fixtures(checkout, scratch)


def second_library_fixtures(scratch):
    from release import second_programs

    import tightfit

    for name in second_programs.MODELS:
        model = second_programs.used_model(name)
        yield f"models/{name}.pt", as_pickle(model)
        yield f"models/{name}.next_step.pt", as_pickle(second_programs.step(model).float())

    for name in second_programs.OPTIMIZERS:
        yield from optimizer_fixtures(name, second_programs.new_optimizer(name))

    for name, reorder in (("exact", False), ("reordered", True)):
        plan = tightfit.plan(second_programs.language_model_step()[1], "min", reorder=reorder)
        yield f"plans/{name}.json", as_json(plan.state_dict())
        yield f"plans/{name}.pt", as_pickle(plan)

    model, optimizer = second_programs.wide_run()
    fit = tightfit.fit(model, "min", optimizer, offload=scratch / "spill")
    second_programs.train(model, optimizer, seeds=[1, 2])
    assert "waits in" in str(fit), fit
    yield "offloaded/state_dicts.pt", as_pickle((model.state_dict(), optimizer.state_dict()))
    yield "offloaded/objects.pt", as_pickle((model, optimizer))
    yield "offloaded/next_losses.json", as_json(second_programs.train(model, optimizer, [3, 4, 5]))


def stopped_runs(checkout, scratch):
    """Runs that Ctrl-C stopped, and the metrics of each had it gone on."""
    from release import commands, second_programs

    for name, line in second_programs.RUNS.items():
        words = f"{second_programs.QUICK} {line} hydra.run.dir={name}".split()
        with interrupted_in(second_programs.STOPPED_AFTER):
            commands.run_command(checkout, "tightfit-train", words, scratch)
        for path in sorted(path for path in (scratch / name).iterdir() if path.is_file()):
            yield f"runs/{name}/{path.name}", path.read_bytes()
        commands.run_command(checkout, "tightfit-train", words, scratch)
        yield f"unbroken/{name}/metrics.jsonl", (scratch / name / "metrics.jsonl").read_bytes()


def sharded_runs(checkout, scratch):
    """As `stopped_runs`, under FSDP on two ranks."""
    from release import on_two_ranks, second_programs

    runs = second_programs.SHARDED_RUNS
    starts = [f"{second_programs.QUICK} {line} hydra.run.dir={name}" for name, line in runs.items()]
    on_two_ranks.train(checkout, scratch, starts, stop_after=second_programs.STOPPED_AFTER)
    for name in runs:
        for path in sorted(path for path in (scratch / name).iterdir() if path.is_file()):
            yield f"runs/{name}/{path.name}", path.read_bytes()
    on_two_ranks.train(checkout, scratch, [f"{start}-unbroken" for start in starts])
    for name in runs:
        metrics = scratch / f"{name}-unbroken" / "metrics.jsonl"
        yield f"unbroken/{name}/metrics.jsonl", metrics.read_bytes()


def second_release(checkout, scratch):
    fixtures = itertools.chain(
        second_library_fixtures(scratch),
        stopped_runs(checkout, scratch),
        sharded_runs(checkout, scratch),
    )
    return ((f"second/{name}", content) for name, content in fixtures)


RELEASES = {"3a06e8f": first_release, "2049674": second_release}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help=f"a checkout of {' or '.join(RELEASES)}")
    checkout = parser.parse_args().checkout.resolve()
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
    if (fixtures := RELEASES.get(commit[:7])) is None:
        sys.exit(f"{checkout} is not at a release")
    sys.path[:1] = [str(checkout / "src"), str(HERE.parent)]
    signal.signal(signal.SIGINT, signal.default_int_handler)

    from release import commands, stored

    import tightfit

    assert Path(tightfit.__file__).is_relative_to(checkout)
    files = dict(stored.FILES)
    with tempfile.TemporaryDirectory() as folder:
        commands.write_data(scratch := Path(folder).resolve())
        for name, content in fixtures(checkout, scratch):
            for path, stand_in in ((scratch, b"."), (checkout, b"tightfit")):
                assert not (name.endswith(".pt") and bytes(path) in content), name
                content = content.replace(bytes(path), stand_in)
            files.setdefault(name, content)
    with tarfile.open(stored.ARCHIVE, "w:xz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    main()
