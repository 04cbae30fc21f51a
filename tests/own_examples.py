"""The quantisers in examples/, registered under the names that their files suggest."""

import runpy
from pathlib import Path

import tightfit

FOLDER = Path(__file__).parents[1] / "examples"
LearnedStep = runpy.run_path(f"{FOLDER}/lsq.py")["LearnedStep"]
QuEST = runpy.run_path(f"{FOLDER}/quest.py")["QuEST"]
four_or_six = runpy.run_path(f"{FOLDER}/four_over_six.py")["four_or_six"]

tightfit.register_format("lsq", module=LearnedStep)
tightfit.register_format("quest", function=QuEST)
tightfit.register_format("fours", like="nvfp4", scale=four_or_six)
