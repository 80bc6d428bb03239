"""Line plots of a section: return against frames, wall time and the intensity of distractions."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from lit_srm.envs.dmc.mode_names import DISTRACTING_MODES, find_base_name
from lit_srm.reports.figures import assign_line_styles
from lit_srm.reports.panels import Grid, Panel, annotate_trained_on, arrange_panels
from lit_srm.reports.published_curves import PublishedCurves
from lit_srm.reports.section import Section
from lit_srm.runs.return_scale import get_return_limits

_TRAINING = "while training"


class Band(NamedTuple):
    """The mean and standard deviation over seeds. `partial_indices` select the scores on a partial set of clips."""

    x: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    is_trained_on: bool = False
    partial_indices: tuple[int, ...] = ()


def set_return_axis(axes: Axes, task: str) -> None:
    if None in (limits := get_return_limits(task)):
        axes.yaxis.set_major_locator(MaxNLocator(4))
    else:
        axes.set(ylim=limits, yticks=range(0, 1001, 250))


def _compute_std(scores: np.ndarray) -> np.ndarray:
    return scores.std(0, ddof=1) if len(scores) > 1 else np.zeros_like(scores[0])


def _interpolate_curves(curves: Iterable[dict[int, float]], frames: np.ndarray) -> np.ndarray:
    return np.array([np.interp(frames, keys := sorted(curve), [curve[key] for key in keys]) for curve in curves])


def _compute_band(curves: list[dict[int, float]]) -> Band | None:
    """Return the band over the range of frames that all `curves` cover, or None if there is no such range."""
    if not curves or not all(curves):
        return None
    frames = np.array(sorted(set().union(*curves)))
    frames = frames[(frames >= max(map(min, curves))) & (frames <= min(map(max, curves)))]
    returns = _interpolate_curves(curves, frames)
    return Band(frames, returns.mean(0), _compute_std(returns)) if len(frames) else None


def _compute_learning_bands(section: Section, task: str, mode: str, by_time: bool) -> dict[str, Band]:
    bands = {}
    for method, tasks in section.runs.items():
        if mode != _TRAINING:
            records = section.get_evaluated_runs(method, task, mode)
            curves = [record.curves[section.get_score_label(method, mode)] for record in records]
        else:
            # An adapted method has the training episodes of the method without adaptation.
            records = [] if section.adaptation_suffixes.get(method) else tasks.get(task, [])
            records = list({record.seed: record for record in reversed(records)}.values())
            curves = [record.training_returns for record in records]
        if (band := _compute_band(curves)) is None or (by_time and not all(record.seconds for record in records)):
            continue
        if by_time:
            band = band._replace(x=_interpolate_curves((record.seconds for record in records), band.x).mean(0) / 60)
        scored_mode = records[0].training_mode if mode == _TRAINING else mode
        bands[method] = band._replace(is_trained_on=section.is_trained_on(method, scored_mode))
    return bands


def _plot_bands(
    axes: Axes, task: str, bands: dict[str, Band], styles: dict[str, dict[str, Any]], x_limit: float | None, marker: str
) -> None:
    for name, (x, mean, std, is_trained_on, partial_indices) in bands.items():
        color = styles[name]["color"]
        if len(x) == 1:
            axes.errorbar(x, mean, std, linewidth=0.8, color=color, marker="o", markersize=2.5, clip_on=False)
        else:
            axes.fill_between(x, mean - std, mean + std, color=color, alpha=0.15, linewidth=0)
            axes.plot(x, mean, linewidth=1, marker=marker, markersize=2.5, **styles[name])
        for index in partial_indices:
            axes.plot(x[index], mean[index], "o", color=color, markerfacecolor="white", markersize=3.5)
        if is_trained_on:
            annotate_trained_on(axes, x[-1], mean[-1], color)
    set_return_axis(axes, task)
    axes.set_xlim(0, x_limit)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if axes.get_xlim()[1] > 10 else "{x:g}")


def _arrange_bands(
    section: Section,
    bands_by_panel: dict[tuple[str, str], dict[str, Band]],
    published_names: Iterable[str],
    x_label: str,
    width: float,
    marker: str = "",
) -> list[Figure]:
    """Draw a panel for each task and subtitle. The x axis ends with the section's own curves."""
    styles = assign_line_styles([*section.runs, *published_names])
    labels = {
        name: section.get_legend_label(name) if name in section.runs else section.get_name(name) for name in styles
    }
    for name in styles.keys() - section.runs.keys():
        styles[name]["linestyle"] = "--"
    panels = []
    for (task, subtitle), bands in bands_by_panel.items():
        x_limit = 1.03 * max((band.x[-1] for name, band in bands.items() if name in section.runs), default=0) or None
        plot = functools.partial(_plot_bands, task=task, bands=bands, styles=styles, x_limit=x_limit, marker=marker)
        is_marked = any(band.is_trained_on for band in bands.values())
        panels.append(Panel(f"{task}\n{subtitle}", plot, [labels[name] for name in bands], is_marked))
    legend: dict[str, Artist] = {labels[name]: Line2D([], [], linewidth=1.5, **style) for name, style in styles.items()}
    task_count, subtitle_count = (len({key[axis] for key in bands_by_panel}) for axis in (0, 1))
    row_length = subtitle_count if len(panels) == task_count * subtitle_count else 0
    return arrange_panels(panels, Grid(x_label, "return", legend, row_length=row_length), width)


def plot_learning_curves(
    section: Section, width: float, by_time: bool = False, published: PublishedCurves | None = None
) -> list[Figure]:
    """Plot each task and mode that has a curve, or by wall time only the first such mode of each task."""
    published, bands_by_panel = published or {}, {}
    for task in section.tasks:
        modes = section.modes
        # Runs that were evaluated only at the end would otherwise have no curve.
        if any(
            len(run.curves.get("train", ())) == 1
            for run in section.select_runs(section.runs, [task], {"train"} & set(modes))
        ):
            modes = [_TRAINING, *modes]
        for mode in modes:
            bands = _compute_learning_bands(section, task, mode, by_time)
            if any(len(band.x) > 1 for band in bands.values()):
                bands_by_panel[task, mode] = bands
                if by_time:
                    break
        # Published curves share a panel with the runs' curves, which may be those of the training episodes.
        panel_key = (task, next((mode for mode in ("train", _TRAINING) if (task, mode) in bands_by_panel), "train"))
        for name, curves in published.items() if "train" in modes else ():
            if band := _compute_band(curves.get(task, [])):
                if panel_key not in bands_by_panel:
                    bands_by_panel[panel_key] = _compute_learning_bands(section, task, "train", by_time)
                bands_by_panel[panel_key][name] = band
    x_label = "wall time, minutes" if by_time else "environment frames (agent steps × action repeat)"
    return _arrange_bands(section, bands_by_panel, published, x_label, width)


def _group_distracting_modes(modes: list[str]) -> dict[str, list[tuple[float, str]]]:
    """Return the intensities and labels of each variant of the Distracting Control Suite that has several.

    Each DAVIS directory is a separate variant, whose name ends with its fingerprint.
    """
    variants = defaultdict(list)
    for mode in modes:
        if "+" not in mode and (name := find_base_name(mode) or "") in DISTRACTING_MODES:
            variants[re.sub(r"_(0\.\d+|easy|medium|hard|partial_\d+of\d+)", "", mode)].append(
                (DISTRACTING_MODES[name].level.intensity, mode)
            )
    origin = [(0.0, "train")] * ("train" in modes)
    return {variant: origin + sorted(points) for variant, points in variants.items() if len(points) > 1}


def plot_intensity_curves(section: Section, width: float) -> list[Figure]:
    bands_by_panel: dict[tuple[str, str], dict[str, Band]] = defaultdict(dict)
    variants = _group_distracting_modes(section.modes)
    for task, (variant, points), method in itertools.product(section.tasks, variants.items(), section.runs):
        scored_points = [point for point in points if section.get_evaluated_runs(method, task, point[1])]
        if any(intensity for intensity, _ in scored_points):
            intensities, modes = zip(*scored_points, strict=True)
            scores = [section.get_scores(method, task, mode) for mode in modes]
            bands_by_panel[task, variant][method] = Band(
                np.array(intensities),
                np.array([values.mean() for values in scores]),
                np.array(list(map(_compute_std, scores))),
                section.is_trained_on(method, modes[-1]),
                tuple(index for index, mode in enumerate(modes) if "_partial" in mode),
            )
    return _arrange_bands(section, bands_by_panel, (), "intensity", width, marker="o")
