"""`make gpu-check`: the GPU tests and benchmarks, as one table."""

import argparse
import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import psutil
import torch

from lit_srm.runs.csv_io import format_text_table, read_rows

_ROOT = Path(__file__).parents[1]
# With start-up and the time that interrupted parts take to exit, the command ends within 10 minutes.
_TIMEOUT_SECONDS = 580
_UNTIMED_TIMEOUT_SECONDS = 190
_EXIT_TIMEOUT_SECONDS = 3
_SHARD_COUNT = 6
# Parts of `make bench`. Each has a process of its own, so that a failure costs only its rows.
_TIMED_PARTS = ("updates", "gpu-runs", "graphs")
Line = tuple[str, str, str]


def _stop_process_tree(process: psutil.Process) -> None:
    """Interrupt `process` and its descendants, which would slow the later benchmarks, and kill those that remain."""
    processes = [process, *process.children(recursive=True)]
    # An interrupted pytest still reports the tests that it has run.
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        for member in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(signal_number)
        _, processes = psutil.wait_procs(processes, _EXIT_TIMEOUT_SECONDS)


def run_with_timeout(name: str, timeout_seconds: float, *arguments: str) -> list[Line]:
    """Run `python -m` with `arguments`, with its output on stderr. Return a row if it fails or times out."""
    process = psutil.Popen([sys.executable, "-m", *arguments], cwd=_ROOT, stdout=sys.stderr)
    try:
        exit_code = process.wait(timeout_seconds)
    except psutil.TimeoutExpired:
        _stop_process_tree(process)
        return [(name, "FAILED", f"took more than {timeout_seconds} s")]
    return [(name, "FAILED", f"exit status {int(exit_code)}")] if exit_code else []


def run_tests(test_path: Path, directory: Path, timeout_seconds: int) -> Iterator[Line]:
    """Run the tests in several processes, without pytest-xdist, which a GPU image may lack."""
    pytest_arguments = ["pytest", "-q", "-m", "gpu"]
    listing = subprocess.run(
        [sys.executable, "-m", *pytest_arguments, "--collect-only", test_path],
        cwd=_ROOT,
        capture_output=True,
        text=True,
    )
    names = re.findall(r"^\S+\.py::(.+)$", listing.stdout, re.MULTILINE)
    # If the collection failed, running the whole file reports its error.
    first_id, *other_ids = [f"{test_path}::{name}" for name in names] or [str(test_path)]
    # The first test takes longest, so it has its own process.
    shards = [[first_id], *filter(None, (other_ids[index::_SHARD_COUNT] for index in range(_SHARD_COUNT)))]

    def run_shard(index: int) -> list[Line]:
        arguments = [*pytest_arguments, f"--junitxml={directory}/tests{index}.xml", *shards[index]]
        return run_with_timeout(f"tests, process {index + 1} of {len(shards)}", timeout_seconds, *arguments)

    with ThreadPoolExecutor(len(shards)) as pool:
        yield from itertools.chain(*pool.map(run_shard, range(len(shards))))
    reports = map(ElementTree.parse, sorted(directory.glob("tests*.xml")))
    passed_seconds: dict[str, list[float]] = defaultdict(list)
    for case in (case for report in reports for case in report.iter("testcase")):
        if "name" not in case.attrib:
            continue
        failure = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        name = case.attrib["name"].removeprefix("test_").replace("_", " ")
        if failure is None:
            passed_seconds[name.partition("[")[0]].append(float(case.attrib["time"]))
        else:
            yield (
                name,
                "skipped" if failure.tag == "skipped" else "FAILED",
                failure.attrib["message"].partition("\n")[0][:90],
            )
    for name, seconds in passed_seconds.items():
        yield (name, "passed", f"{sum(seconds):.0f} s" + (f", {len(seconds)} cases" if len(seconds) > 1 else ""))


def run_benchmark(part: str, directory: Path, timeout_seconds: int, *arguments: str) -> Iterator[Line]:
    output_path = Path(tempfile.mkdtemp(dir=directory)) / "bench.csv"
    yield from run_with_timeout(
        f"make bench ARGS=--only={part}",
        timeout_seconds,
        "tools.bench",
        f"--only={part}",
        f"--out={output_path}",
        *arguments,
    )
    for row in read_rows(output_path) if output_path.exists() else ():
        measurement = f"{float(row['candidate']):,.2f} {row['unit']}" + (
            f", ratio {float(row['ratio']):.2f}" if row["ratio"] else ""
        )
        if "--device=cpu" in arguments:
            yield (row["name"], "dry run", measurement)
        elif row["ratio"] and row["target"]:
            status = "met" if float(row["ratio"]) >= float(row["target"]) else "missed"
            yield (row["name"], status, f"{measurement}, target {float(row['target']):.2f}")
        else:
            yield (row["name"], "measured", measurement)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `make bench`.")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tests this script without a GPU")
    parser.add_argument("--only", nargs="+", help=f"the benchmarks after the tests; default: {' '.join(_TIMED_PARTS)}")
    options, extra_arguments = parser.parse_known_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.exit(2, "torch sees no GPU, so nothing was checked; `lit-srm doctor` may say why\n")
    # A background job of a shell script ignores SIGINT, and the subprocesses would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["LIT_SRM_CHECK_DEVICE"], start = options.device, time.monotonic()
    is_gpu = options.device == "cuda"
    arguments = [f"--device={options.device}", f"--rounds={5 if is_gpu else 1}", *extra_arguments]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        directory, timeout_seconds = Path(name), _UNTIMED_TIMEOUT_SECONDS
        # None of these is timed, so they share the GPU.
        untimed_parts = [run_tests(_ROOT / "tests" / "test_gpu.py", directory, timeout_seconds)]
        if is_gpu and not options.only:
            untimed_parts.append(run_benchmark("precision", directory, timeout_seconds, *arguments))
            # This fills the compiler's cache for the timed updates, and its rows are discarded.
            pool.submit(list, run_benchmark("updates", directory, timeout_seconds, *arguments, "--rounds=1"))
        lines = [line for part_lines in pool.map(list[Line], untimed_parts) for line in part_lines]
        pool.shutdown()
        for part in options.only or _TIMED_PARTS:
            remaining_seconds = max(0, int(start + _TIMEOUT_SECONDS - time.monotonic()))
            lines += run_benchmark(part, directory, remaining_seconds, *arguments)
    device = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU, as a dry run"
    print(
        f"On {device}, with torch {torch.__version__}, in {time.monotonic() - start:.0f} s\n{format_text_table(lines)}"
    )
    return int(any(status == "FAILED" for _, status, _ in lines))


if __name__ == "__main__":
    sys.exit(main())
