"""Rebuilds the docs' tables and the README's figure from results/."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imread

from lit_srm.reports import estimates, figures
from lit_srm.reports.collect import collect_records
from lit_srm.reports.formats import Table, TableCell, format_markdown_table
from lit_srm.reports.grouping import group_into_sections
from lit_srm.reports.section import Section
from lit_srm.reports.tables import build_task_table

ROOT = Path(__file__).parents[1]
_HIGHLIGHT_COLOR, _DEFAULT_COLOR = "#D55E00", "#0072B2"


def read_section(name: str) -> Section:
    records, read_warnings = collect_records([ROOT / "results" / name])
    assert not read_warnings, read_warnings
    (section,), _ = group_into_sections(records)
    return section


def _group_methods_by_task(section: Section) -> dict[str, list[str]]:
    """Return the methods of each task, with tasks in descending order of their method count."""
    methods_by_task = {
        task: [method for method, method_tasks in section.runs.items() if task in method_tasks]
        for task in section.tasks
    }
    return dict(sorted(methods_by_task.items(), key=lambda pair: -len(pair[1])))


def format_tables(section: Section) -> str:
    tables = []
    for task in _group_methods_by_task(section):
        table = build_task_table(section, task)
        # The seed count is constant along a row, so it gets one column.
        rows = [
            [name, TableCell(str(len(section.runs[name.text][task])))] + [cell._replace(note="") for cell in scores]
            for name, *scores in table.rows
        ]
        tables.append(format_markdown_table(replace(table, header=[task, "seeds", *table.header[1:]], rows=rows)))
    if note := section.explain_marks(section.tasks, section.modes).strip():
        tables.append(f"{note}\n")
    return "\n".join(tables)


def format_mode_table(section: Section) -> str:
    """Return the mean returns of a section's one method, with a row for each mode and for the mean of DMC-GB2's."""
    (method,) = section.runs
    means = {mode: [section.get_scores(method, task, mode).mean() for task in section.tasks] for mode in section.modes}
    dmcgb2_means = [values for mode, values in means.items() if mode.startswith("dmcgb2_")]
    means[f"mean of DMC-GB2's {len(dmcgb2_means)}"] = list(np.mean(dmcgb2_means, 0))
    rows = [
        [TableCell(label), *(TableCell(f"{value:.0f}") for value in (*values, np.mean(values)))]
        for label, values in means.items()
    ]
    return format_markdown_table(Table("", "", "", ["mode", *section.tasks, "mean"], rows))


def format_seed_table(section: Section) -> str:
    """Return a row for each method and task, with its budget, its mean training time and each seed's `train` score."""
    rows = []
    for method, records_by_task in section.runs.items():
        for task, records in sorted(records_by_task.items()):
            scores = [record.scores["train"] for record in sorted(records, key=lambda record: record.seed)]
            minutes = np.mean([max(record.seconds.values()) for record in records]) / 60
            budget = [f"{records[0].frames:,}", str(records[0].action_repeat), f"{minutes:.0f}"]
            rows.append([task, method, *budget, ", ".join(f"{score:.0f}" for score in scores)])
    header = ["task", "method", "frames", "action repeat", "minutes", "score of each seed"]
    return format_markdown_table(Table("", "", "", header, [list(map(TableCell, row)) for row in rows]))


def _plot_panel(axes: Axes, section: Section, task: str, methods: list[str], mode: str) -> None:
    for row_index, method in enumerate(methods):
        if len(scores := section.get_scores(method, task, mode)):
            mean, interval = estimates.estimate_task_mean([scores])
            axes.barh(
                row_index, mean, 0.7, color=_HIGHLIGHT_COLOR if method == "robust" else _DEFAULT_COLOR, alpha=0.45
            )
            axes.plot(scores, [row_index] * len(scores), "k.", markersize=3)
            if interval:
                axes.plot(interval, [row_index] * 2, "k", linewidth=0.8)
    axes.set(xlim=(0, 1000), xticks=[0, 400, 800], ylim=(len(methods) - 0.4, -0.6))
    axes.set_yticks(range(len(methods)), methods)
    axes.grid(axis="y", visible=False)


def plot_results(section: Section) -> Figure:
    tasks, modes = _group_methods_by_task(section), section.modes
    heights = [len(methods) for methods in tasks.values()]
    figure = Figure((8, 0.8 + 0.18 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(tasks), len(modes), sharex=True, sharey="row", height_ratios=heights, squeeze=False)
    for row, (task, methods) in zip(grid, tasks.items(), strict=True):
        for axes, mode in zip(row, modes, strict=True):
            _plot_panel(axes, section, task, methods, mode)
        row[0].set_ylabel(task.replace("-", "\n"))
    for axes, mode in zip(grid[0], modes, strict=True):
        axes.set_title(mode)
    figure.supxlabel("Return. Bars are means, dots seeds, and lines 95% bootstrap intervals.", fontsize=9)
    return figure


def render_page(page: str) -> str:
    """Return the text of `page` with regenerated tables between each pair of markers."""
    text = (ROOT / page).read_text("utf-8")
    for name, format_section in PAGES[page].items():
        before, start_marker, remainder = text.partition(f"<!-- results/{name} -->\n")
        _, end_marker, after = remainder.partition("<!-- end -->")
        assert end_marker, f"{page} must have a pair of markers for results/{name}"
        assert start_marker not in remainder, f"{page} must have only one pair of markers for results/{name}"
        text = f"{before}{start_marker}\n{format_section(read_section(name))}\n{end_marker}{after}"
    return text


def write_figure(figure: Figure, path: Path) -> None:
    """Write `figure` as PNG only if its pixels differ from the file's, since the bytes also depend on the encoder."""
    figure.savefig(content := io.BytesIO(), format="png", dpi=110)
    if not path.exists() or not np.array_equal(imread(path), imread(io.BytesIO(content.getvalue()))):
        path.write_bytes(content.getvalue())


PAGES = {
    "README.md": {"study": format_tables},
    "docs/results.md": {"ablation": format_tables, "decqn": format_seed_table, "camera": format_mode_table},
}

if __name__ == "__main__":
    for page in PAGES:
        (ROOT / page).write_text(render_page(page), "utf-8")
    with figures.use_report_style():
        write_figure(plot_results(read_section("study")), ROOT / "docs" / "images" / "study.png")
