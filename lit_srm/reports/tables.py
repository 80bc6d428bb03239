"""A section's final scores, by mode and by task."""

import itertools
import statistics
from collections import Counter, defaultdict

from lit_srm.formatting import format_count
from lit_srm.reports.formats import Table, TableCell
from lit_srm.reports.section import Section

MISSING_CELL = TableCell("–")
_MAX_MODE_COLUMN_COUNT = 8
_MAX_LISTED_EXCEPTIONS = 6


def summarize_scores(section: Section, method: str, task: str, mode: str) -> TableCell:
    scores, decimals = section.get_scores(method, task, mode), section.return_decimals
    if not len(scores):
        return MISSING_CELL
    std = float(scores.std(ddof=1)) if len(scores) > 1 else None
    numbers = {"mean": float(scores.mean()), "std": std, "n": len(scores)}
    detail = "" if std is None else f"± {std:.{decimals}f}"
    marks = section.get_marks(method, [task], mode)
    return TableCell(f"{scores.mean():z.{decimals}f}", detail, f"(n={len(scores)})", marks, numbers)


def _average_cells(cells: tuple[TableCell, ...]) -> TableCell:
    if MISSING_CELL in cells:
        return MISSING_CELL
    mean = statistics.fmean(cell.numbers["mean"] for cell in cells)
    marks = "".join(dict.fromkeys(mark for cell in cells for mark in cell.marks))
    return TableCell(f"{mean:.0f}", marks=marks, numbers={"mean": mean})


def _mark_best(cells: list[TableCell]) -> list[TableCell]:
    means = [float(cell.text) for cell in cells if cell != MISSING_CELL]
    return [
        cell._replace(is_best=len(means) > 1 and cell != MISSING_CELL and float(cell.text) == max(means))
        for cell in cells
    ]


def build_score_table(section: Section, mode: str) -> Table:
    """Build a table of tasks by methods for `mode`."""
    methods = section.get_methods(mode)
    tasks = [task for task in section.tasks if section.select_runs(methods, [task], [mode])]
    cells = {task: [summarize_scores(section, method, task, mode) for method in methods] for task in tasks}
    averages = list(map(_average_cells, zip(*cells.values(), strict=True)))
    if len(tasks) > 1 and any(cell != MISSING_CELL for cell in averages):
        cells["average"] = averages
    rows = [[TableCell(name), *_mark_best(row)] for name, row in cells.items()]
    header = ["task", *map(section.get_name, methods)]
    return Table(f"scores-{mode}", mode, _build_caption(section, tasks, [mode]), header, rows)


def build_task_table(section: Section, task: str) -> Table:
    """Build a table of methods by modes for `task`, or of modes by methods if there are many modes."""
    methods = [method for method, tasks in section.runs.items() if task in tasks]
    modes = [mode for mode in section.modes if section.select_runs(methods, [task], [mode])]
    cells = [_mark_best([summarize_scores(section, method, task, mode) for method in methods]) for mode in modes]
    names = list(map(section.get_name, methods))
    if len(modes) > max(_MAX_MODE_COLUMN_COUNT, len(methods)):
        header, rows = ["mode", *names], [[TableCell(mode), *row] for mode, row in zip(modes, cells, strict=True)]
    else:
        header, rows = ["method", *modes], [list(row) for row in zip(map(TableCell, names), *cells, strict=True)]
    return Table(f"task-{task}", task, _build_caption(section, [task], modes), header, rows)


def _format_range(counts: set[int], noun: str) -> str:
    return f"{min(counts):,} to " * (len(counts) > 1) + format_count(max(counts), noun)


def describe_seed_counts(section: Section, tasks: list[str], modes: list[str]) -> str:
    """Return text such as `5 seeds (3 for drq on walker-walk)`, or a range if there are many exceptions."""
    counts = {
        key: len(records)
        for key in itertools.product(section.runs, tasks, modes)
        if (records := section.get_evaluated_runs(*key))
    }
    ((majority, _),) = Counter(counts.values()).most_common(1)
    exceptions: dict[int, list[str]] = defaultdict(list)
    for method in section.runs:
        method_counts = {key[1:]: count for key, count in counts.items() if key[0] == method}
        for (task, mode), count in method_counts.items():
            scope = "" if len(set(method_counts.values())) == 1 else f" on {task if len(modes) == 1 else mode}"
            if count != majority and section.get_name(method) + scope not in exceptions[count]:
                exceptions[count].append(section.get_name(method) + scope)
    if sum(map(len, exceptions.values())) > _MAX_LISTED_EXCEPTIONS:
        return _format_range(set(counts.values()), "seed")
    details = "; ".join(f"{count} for {', '.join(names)}" for count, names in sorted(exceptions.items()))
    return format_count(majority, "seed") + f" ({details})" * bool(details)


def _build_caption(section: Section, tasks: list[str], modes: list[str]) -> str:
    records = section.select_runs(section.runs, tasks, modes)
    episode_counts = {
        record.episode_counts[section.get_score_label(method, mode)]
        for method, task, mode in itertools.product(section.runs, tasks, modes)
        for record in section.get_evaluated_runs(method, task, mode)
    }
    return (
        f"Return of the final policy under the {records[0].preset} preset, "
        f"after {_format_range({record.frames for record in records}, 'frame')}: "
        f"mean ± sample standard deviation over {describe_seed_counts(section, tasks, modes)}, "
        f"each evaluated on {_format_range(episode_counts, 'episode')}. "
        "Bold is the highest mean, which is not a significance test." + section.explain_marks(tasks, modes)
    )
