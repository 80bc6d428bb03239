import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

from lit_srm.runs.csv_io import read_rows
from tests.support import REPOSITORY_ROOT

EXAMPLE_PATHS = sorted((REPOSITORY_ROOT / "examples").glob("*.py"))
WALKTHROUGH_DIRECTORY = REPOSITORY_ROOT / "examples" / "walkthrough"
SCORE_PATTERN = r"over (1 evaluation episode|(?!1 )\d+ evaluation episodes) \(mode train\)"
# One interpreter runs all examples, since importing torch and Lightning takes longer than an example.
RUNNER_CODE = """
import contextlib, runpy, sys
# This flag halves the walk-through's grid, and the other examples read no arguments.
paths, sys.argv[1:] = sys.argv[1:], ["--aug=tint"]
for path in paths:
    with open(path + ".log", "w") as log, contextlib.redirect_stdout(log):
        runpy.run_path(path, run_name="__main__")
"""


def run_interpreter(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_examples_run_outside_checkout(tmp_path):
    scripts = [shutil.copy(path, tmp_path) for path in EXAMPLE_PATHS]
    assert scripts
    walkthrough = shutil.copytree(WALKTHROUGH_DIRECTORY, tmp_path / "walkthrough") / "run.py"
    run_interpreter("-c", RUNNER_CODE, *scripts, walkthrough)
    for script in scripts:
        assert re.search(SCORE_PATTERN, Path(f"{script}.log").read_text()), script
    assert_walkthrough_outputs(["drq+tint"])


def assert_walkthrough_outputs(expected_methods):
    output_directory = Path("runs/walkthrough-tiny")
    assert imread(output_directory / "preview.png").std() > 0.01
    rows = read_rows(output_directory / "report" / "scores.csv")
    assert sorted(row["method"] for row in rows if row["mode"] == "builtin_color_hard") == expected_methods


@pytest.mark.slow
def test_walkthrough_compares_both_methods():
    run_interpreter(WALKTHROUGH_DIRECTORY / "run.py")
    assert_walkthrough_outputs(["drq", "drq+tint"])


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLE_PATHS, ids=lambda path: path.stem)
def test_example_runs_in_new_interpreter(path, tmp_path):
    assert re.search(SCORE_PATTERN, run_interpreter(shutil.copy(path, tmp_path)))
