"""Tests how `make gpu-check` runs its subprocesses."""

import psutil
import pytest

from tools import gpu_check

# Like the `precision` benchmark, it waits for a subprocess in a thread, so SIGINT to it alone stops neither.
THREADED_PARENT_SOURCE = """
import pathlib, subprocess, threading
child = subprocess.Popen(["sh", "-c", "trap '' INT; exec sleep 60"])
pathlib.Path(__file__).with_name("pid").write_text(str(child.pid))
threading.Thread(target=child.wait).start()
"""
SAMPLE_TESTS_SOURCE = """
import time, pytest
pytestmark = pytest.mark.gpu
def test_failure(): raise ValueError("wrong value")
@pytest.mark.parametrize("value", ["a b", "c.d", "e"])
def test_success(value): pass
def test_hang(): time.sleep(60)
"""


def test_timeout_is_reported_and_stops_descendants(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpu_check, "_EXIT_TIMEOUT_SECONDS", 0.2)
    (tmp_path / "threaded_parent.py").write_text(THREADED_PARENT_SOURCE)
    assert gpu_check.run_with_timeout("part", 3, "threaded_parent") == [("part", "FAILED", "took more than 3 s")]
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.fixture
def run_sample_tests(tmp_path, monkeypatch):
    """Return a function that runs a test file's source without any pytest plugin, and returns the rows."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(gpu_check, "_ROOT", tmp_path)
    monkeypatch.setattr(gpu_check, "_SHARD_COUNT", 2)

    def run_source(source):
        (path := tmp_path / "test_sample.py").write_text(source)
        return list(gpu_check.run_tests(path, tmp_path, 8))

    return run_source


@pytest.mark.slow
def test_results_from_before_a_timeout_are_reported(run_sample_tests):
    assert run_sample_tests(SAMPLE_TESTS_SOURCE) == [
        ("tests, process 1 of 3", "FAILED", "exit status 1"),
        ("tests, process 3 of 3", "FAILED", "took more than 8 s"),
        ("failure", "FAILED", "ValueError: wrong value"),
        ("success", "passed", "0 s, 3 cases"),
    ]


def test_collection_error_is_a_failure(run_sample_tests):
    assert run_sample_tests("import missing_module") == [
        ("tests, process 1 of 1", "FAILED", "exit status 2"),
        ("sample", "FAILED", "collection failure"),
    ]
