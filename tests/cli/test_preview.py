import pytest
import torch
from matplotlib.image import imread

from lit_srm.analysis.preview import build_algorithm_panels, build_panels
from lit_srm.augment.registry import build_augmentation
from lit_srm.batch import Spaces
from lit_srm.cli.main import main
from tests.support import TINY_RUN_ARGS, parse_settings


def test_preview_shows_applied_mask():
    for column in build_panels(
        build_augmentation("conv+srm", {"srm": {"p": 0, "inner": 0.1, "width": 0.1}}), torch.rand(2, 9, 20, 20)
    ):
        keep_mask = column["mask"]
        assert 0 < keep_mask.sum() < keep_mask.numel()
        torch.testing.assert_close(column["masked spectrum"], column["spectrum"] * keep_mask, atol=1e-4, rtol=0)


def test_preview_depends_only_on_its_seed():
    for name in ("first", "second"):
        assert (
            main(["preview", "--task=gym:tests.toy_env:Toy-v0", "--aug=conv", "--samples=2", f"--out={name}.png"]) == 0
        )
    assert (imread("first.png") == imread("second.png")).all()


def test_preview_has_more_rows_for_srm():
    for aug in ("srm", "crop"):
        assert main(["preview", "--aug", aug, "--samples=2", f"--out=images/{aug}.png"]) == 0
    assert imread("images/srm.png").shape[0] > 2 * imread("images/crop.png").shape[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "specify an augmentation"),
        (["--aug=srm", "--out=a.txt"], "--out must end"),
        (["--aug=Robust"], "use ALGO=Robust"),
    ],
)
def test_preview_rejects_invalid_arguments(arguments, expected, capsys):
    assert main(["preview", *arguments]) == 2
    assert expected in capsys.readouterr().err


def test_preview_shows_training_inputs_of_algorithm():
    stacks = torch.tensor([0.1, 0.2, 0.4]).repeat(3)[:, None, None].repeat(16, 1, 28, 28)
    stacks[:, 0::3, 10:14, 10:14] = 1
    robust, sada = (
        parse_settings(*TINY_RUN_ARGS, f"--algo={algo}").build_algorithm(Spaces(9, 28, 1))
        for algo in ("robust", "sada")
    )
    column = build_algorithm_panels(robust, stacks)[0]
    assert list(column) == ["frame", "foreground mask", "composite image"]
    assert column["foreground mask"][:, 10:14, 10:14].sum() == column["foreground mask"].sum() == 3 * 16
    # An overlay alone would not move the square.
    is_moved = [
        panel["after"][0, 10:14, 10:14].max() < 0.2 for panel in build_algorithm_panels(sada, stacks.repeat(3, 1, 1, 1))
    ]
    assert any(is_moved)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--algo=robust", "--aug=srm"], ["--extensions=align"]], ids=" ".join)
def test_preview_command_supports_color_key_methods(arguments):
    assert main(["preview", *arguments, "--samples=2"]) == 0
