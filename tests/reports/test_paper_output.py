"""Tables and figures as a paper includes them: selection, LaTeX, sizes, and published curves."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import matplotlib
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from lit_srm.cli.main import main
from lit_srm.envs.dmc.mode_names import DMCGB2_MODES, MODE_GROUPS
from lit_srm.errors import UserError
from lit_srm.reports.aggregates import build_aggregate_table, compute_aggregate
from lit_srm.reports.curve_plots import plot_intensity_curves, plot_learning_curves
from lit_srm.reports.figures import assign_line_styles, use_report_style
from lit_srm.reports.grouping import group_into_sections
from lit_srm.reports.latex import format_latex
from lit_srm.reports.method_labels import format_setting
from lit_srm.reports.panels import MAX_FIGURE_HEIGHT, PAPER_STYLE
from lit_srm.reports.published import build_published_table
from lit_srm.reports.published_curves import read_published_curves
from lit_srm.reports.score_plots import plot_intervals, plot_score_bars
from lit_srm.reports.selection import Selection, apply_selection, parse_methods, split_list
from lit_srm.reports.tables import build_score_table, build_task_table
from lit_srm.runs.records import RunRecord
from tests.reports.fakes import write_fake_run
from tests.reports.test_report import read_csv_cells

ALL_MODES = ("train", *DMCGB2_MODES, *MODE_GROUPS["builtin_distracting"])
SPECIAL_NAME = r"[α=0.1] 100% a_b & #{c} ~^\ <$>|* ≤≥≈≠∞′×→∗★ϵϕ"


def build_record(method="drq", task="walker-walk", seed=0, modes=("train",), **fields):
    """Build a record whose final score on the mode with index i is 900 - 40 i + seed."""
    curves = {mode: {500: 100.0, 1000: 900.0 - 40 * index + seed} for index, mode in enumerate(modes)}
    path, counts = Path(method, task, str(seed)), dict.fromkeys(modes, 2)
    return RunRecord(path, "dmcgb2", task, method, seed, 1000, 2, "finished", {}, "", curves, counts, **fields)


def build_section(*records):
    (section,), _ = group_into_sections(list(records))
    return section


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([3e-4, 0.001, 0.99, 1.0, 0.0, 0.9995, 64], ["3e-4", "1e-3", "0.99", "1.0", "0.0", "0.9995", "64"]),
        ([10**-3.5, 0.1 + 0.2, 1 / 3, 0.9999991], ["3.16e-4", "0.3", "0.333", "0.999999"]),
        ([0.1234567, 0.1234789, 0.123], ["0.12346", "0.12348", "0.123"]),
    ],
)
def test_swept_values_are_short_and_distinct(values, expected):
    assert [format_setting(value, values) for value in values] == expected


def test_methods_flag_splits_outside_brackets():
    entries = split_list("drq [lr=3e-4, p=0.5]=A (x, y), srm,*")
    assert parse_methods(entries) == {"drq [lr=3e-4, p=0.5]": "A (x, y)", "srm": None, "*": None}


def test_config_file_and_flags_rename_order_and_filter():
    for aug, score in (("none", 100), ("srm", 200), ("conv", 300)):
        write_fake_run(f"runs/{aug}", aug=aug, modes={"train": 600, "video_hard": score})
    write_fake_run("runs/other", task="cartpole-swingup", modes={"video_hard": 50})
    Path("report.yaml").write_text(
        "methods:\n  drq+srm: Ours, 1.0\n  drq:\nmodes: [train]\n"
        "tasks: walker_walk\nbaseline: Ours, 1.0\npage-width: 5.5\n"
    )
    assert main(["report", "--config=report.yaml", "--modes=official", "--out=out"]) == 0
    assert [row[1:8] for row in read_csv_cells("out/scores.csv")[1:]] == [
        ["Ours, 1.0", "walker-walk", 0, 160_000, "video_hard", 2, 200],
        ["drq", "walker-walk", 0, 160_000, "video_hard", 2, 100],
    ]
    assert read_csv_cells("out/quick/aggregates-video_hard.csv")[2] == ["drq", "Ours, 1.0", 0, 100, 500]
    assert b"/MediaBox [ 0 0 396 " in Path("out/quick/scores.pdf").read_bytes()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("method: drq", "nearest: methods"),
        ("methods: [{a: b}]", "must be text"),
        ("methods: drg", "nearest: drq"),
        ("methods: [drq=A, drq+srm=A]", "2 methods of the section quick are named 'A'"),
        ("modes: color_hard", "unknown mode"),
        ("column_width: 240", "2.5 to 20 inches"),
        ("curves: absent.csv", "does not exist"),
    ],
)
def test_report_rejects_invalid_config(config, expected, capsys):
    for aug in ("none", "srm"):
        write_fake_run(f"runs/{aug}", aug=aug)
    Path("report.yaml").write_text(config)
    assert main(["report", "--config=report.yaml"]) == 2
    assert expected in capsys.readouterr().err


def test_renaming_keeps_privileged_suffix():
    section = build_section(build_record("robust (privileged)"), build_record("drq"), build_record("sac"))
    (section,) = apply_selection([section], Selection({"robust (privileged)": "Ours", "*": None, "drq": None}))
    assert build_score_table(section, "train").header == ["task", "Ours (privileged)", "sac", "drq"]


def test_latex_table_has_label_and_seed_counts_in_caption():
    section = build_section(
        *(build_record(method, seed=seed) for method, seed in zip("aaabbbcc", [0, 1, 2] * 3, strict=False))
    )
    latex = format_latex(build_score_table(section, "train"), "paper-scores-train")
    assert "over 3 seeds (2 for c)" in latex
    assert "\\label{tab:paper-scores-train}\n" in latex
    assert "walker-walk & \\textbf{901} {\\scriptsize $\\pm$ 1} & " in latex
    assert "n=" not in latex


@pytest.mark.skipif(not shutil.which("pdflatex") and os.environ.get("CI") != "true", reason="needs pdflatex")
def test_latex_tables_compile_and_fit_the_page():
    records = [build_record(f"svea-o+srm [p=0.{index}]", modes=ALL_MODES) for index in range(30)]
    records += [build_record("drq", seed=seed, modes=ALL_MODES, training_mode="color_easy") for seed in range(3)]
    (section,) = apply_selection([build_section(*records)], Selection({"svea-o+srm [p=0.0]": SPECIAL_NAME, "*": None}))
    tables = [
        build_task_table(section, "walker-walk"),
        build_score_table(section, "dmcgb2_color_hard"),
        build_published_table(section, "dmcgb2_color_hard"),
        build_aggregate_table(section, compute_aggregate(section, "dmcgb2_color_hard", None)),
    ]
    Path("paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\textwidth=6.75in\textheight=9in"
        + "\\begin{document}\n"
        + "".join(format_latex(table, table.name) for table in tables)
        + r"\end{document}"
    )
    result = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], capture_output=True, timeout=120)
    assert result.returncode == 0, result.stdout.decode(errors="replace")
    assert not re.findall("Overfull|too large|multiply defined", Path("paper.log").read_text(errors="replace"))
    assert all(rf"\newlabel{{tab:{table.name}}}" in Path("paper.aux").read_text() for table in tables)


def test_no_two_methods_share_a_color():
    assert len({style["color"] for style in assign_line_styles(map(str, range(60))).values()}) == 60


@pytest.mark.parametrize(
    ("width", "modes"),
    [
        (3.25, ("train", "dmcgb2_color_video_hard", *ALL_MODES[-2:])),
        *(pytest.param(width, ALL_MODES, marks=pytest.mark.slow) for width in (2.5, 3.25, 6.75)),
    ],
)
def test_figures_fit_their_width_and_have_no_empty_panel(width, modes):
    section = build_section(
        *(build_record(f"drq+conv{index} [lr=3e-4, picture_share=0.25]", modes=modes) for index in range(3)),
        build_record(task="ball_in_cup-catch"),
    )
    aggregates = [compute_aggregate(section, mode, None) for mode in modes]
    with use_report_style(), matplotlib.rc_context(PAPER_STYLE):
        curves = plot_learning_curves(section, width)
        assert sum(len(figure.axes) for figure in curves) == len(modes) + 1
        for figure in (
            *curves,
            *plot_score_bars(section, width),
            *plot_intervals(section, aggregates, width),
            *plot_intensity_curves(section, width),
        ):
            renderer = FigureCanvasAgg(figure).get_renderer()
            left, bottom, right, top = figure.get_tightbbox(renderer).extents
            assert 0 <= left < right <= figure.get_figwidth() == width
            assert 0 <= bottom < top <= figure.get_figheight() <= MAX_FIGURE_HEIGHT
            assert all(axes.has_data() for axes in figure.axes)
            for legend in figure.legends:
                assert not legend.get_window_extent(renderer).overlaps(figure.axes[-1].get_tightbbox(renderer))


def test_mode_name_selects_labels_with_a_fingerprint():
    modes = ("train", "distracting_0.1_0123abcd", "distracting_0.1_val_4567cdef", "distracting_0.1_0123abcd+shift_easy")
    section = build_section(build_record(modes=modes))
    for name, label in (("distracting_0.1", modes[1]), ("distracting_0.1+shift_easy", modes[3])):
        (selected,) = apply_selection([section], Selection(modes=[name]))
        assert selected.modes == [label]


def test_intensity_figure_has_a_panel_for_each_variant_and_directory():
    modes = (
        "train",
        "distracting_0.1_0123abcd",
        "distracting_0.025_0123abcd",
        "distracting_0.5_partial_6of60_0123abcd",
        "distracting_hard_static",
        "distracting_easy_static",
        "distracting_camera_0.1",
        "distracting_0.2+shift_easy",
        "distracting_0.1_4567cdef",
    )
    (figure,) = plot_intensity_curves(build_section(build_record(modes=modes)), 6.75)
    assert {axes.get_title(): [line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes} == {
        "walker-walk\ndistracting_0123abcd": [[[0, 900], [0.025, 820], [0.1, 860], [0.5, 780]], [[0.5, 780]]],
        "walker-walk\ndistracting_static": [[[0, 900], [0.1, 700], [0.3, 740]]],
    }


CURVE_FILES = {
    "DrQ": (
        "a.csv",
        "step,episode,episode_reward,env,seed,agent\n",
        "{frames},0,{score},ball_in_cup_catch,{seed},DrQ\n",
    ),
    "DrQ-v2": (
        "a.csv",
        ",agent,task,seed,frame,episode_reward,hour\n",
        "0,DrQ-v2,cup_catch,{seed},{frames},{score},0.5\n",
    ),
    "tdmpc2": ("cup-catch.csv", "step,reward,seed\n", "{frames},{score},{seed}\n"),
}


@pytest.mark.parametrize("method", CURVE_FILES)
def test_published_curves_are_drawn_over_the_frames_that_all_seeds_have(method):
    name, header, row = CURVE_FILES[method]
    points = [(1, 0, 10.5), (1, 800, 100.5), (1, 1600, 900), (2, 0, 29.5), (2, 800, 299.5)]
    text = header + "".join(row.format(seed=seed, frames=frames, score=score) for seed, frames, score in points)
    Path(method).mkdir()
    Path(method, "mw-push.csv").write_text("step,success,seed\n0,0.5,1\n")
    Path(method, name).write_text(text)
    curves = read_published_curves([Path(method)], ["ball_in_cup-catch"])
    Path(method, name).write_text("\ufeffCurves\r\n" + text.replace(",", ";").replace(".", ","))
    assert read_published_curves([Path(method, name)], ["ball_in_cup-catch"]) == curves
    (figure,) = plot_learning_curves(build_section(build_record(task="ball_in_cup-catch")), 6.75, published=curves)
    assert figure.axes[0].lines[-1].get_xydata().tolist() == [[0, 20], [800, 200]]
    assert [text.get_text() for text in figure.legends[0].texts] == ["drq", f"{method} (published)"]
    assert "environment frames" in figure.texts[-1].get_text()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("step;reward;seed\n160.000;5;1\n", "line 2 .* thousands separator"),
        ("step,reward,seed\n0,5,1\n0,6,1\n", "line 3 .* second return"),
        ("step,reward,seed\n0,nan,1\n", "not a finite number"),
        ("step,score,seed\n0,5,1\n", "TD-MPC2: step, reward, seed"),
        ("step,episode_reward,env,seed,agent\n0,5,cheetah_run,1,DrQ\n", "no curve for walker-walk"),
    ],
)
def test_invalid_published_curves_are_rejected(text, expected):
    Path("walker-walk.csv").write_text(text)
    with pytest.raises(UserError, match=expected):
        read_published_curves([Path("walker-walk.csv")], ["walker-walk"])


def test_published_curves_join_the_training_episodes_of_runs_without_an_evaluation_curve():
    record = build_record(training_returns={500: 50.0, 1000: 800.0})
    del record.curves["train"][500]
    published = {"DrQ (published)": {"walker-walk": [{0: 10.0, 1000: 700.0}]}}
    (figure,) = plot_learning_curves(build_section(record), 6.75, published=published)
    (axes,) = figure.axes
    assert [line.get_ydata().tolist() for line in axes.lines] == [[50, 800], [10, 700]]


def test_published_curves_need_the_mode_train(capsys):
    write_fake_run("runs/a", modes={"train": 500, "color_hard": 300})
    Path("walker-walk.csv").write_text("step,reward,seed\n0,5,1\n1000,6,1\n")
    assert main(["report", "--curves=walker-walk.csv", "--modes=color_hard"]) == 2
    assert "--curves needs train" in capsys.readouterr().err


def test_one_long_label_does_not_reduce_a_legend_to_one_column():
    methods = ("drq+srm [inner=0.1, lr=3e-4]", "madi", "pad", "rad", "sac", "sada")
    with use_report_style(), matplotlib.rc_context(PAPER_STYLE):
        (figure,) = plot_learning_curves(build_section(*map(build_record, methods)), 3.25)
        extent = figure.legends[0].get_window_extent(FigureCanvasAgg(figure).get_renderer())
    assert extent.height / figure.dpi < 0.5
    assert extent.width / figure.dpi < 3.25


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([{}, {"aa": 0}, {"bb": 0}, {"cc": 0}], ["drq", "drq [aa=0]", "drq [bb=0]", "drq [cc=0]"]),
        ([{}, {"aa": 0}, {"bb": 0}], ["drq [aa=0, bb=1]", "drq [aa=1, bb=0]", "drq [aa=1, bb=1]"]),
        ([{}, {"aa": 0, "bb": 0, "cc": 0}], ["drq [aa=0, bb=0, cc=0]", "drq [aa=1, bb=1, cc=1]"]),
        (
            [{}, {"aa": 0}, {"bb": 0}, {"cc": None}],
            ["drq [aa=0, bb=1, cc=1]", "drq [aa=1, bb=0, cc=1]", "drq [aa=1, bb=1, cc=1]", "drq [aa=1, bb=1]"],
        ),
    ],
)
def test_ablation_labels_have_only_the_changed_setting(changes, expected):
    records = [build_record(seed=seed) for seed in range(len(changes))]
    for record, change in zip(records, changes, strict=True):
        record.settings.update({"aa": 1, "bb": 1, "cc": 1} | change)
    assert list(build_section(*records).runs) == expected
