import hashlib
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lit_srm.envs.dmc.appearance import TRAINING_APPEARANCE
from lit_srm.envs.dmc.mode_names import changes_colors, get_label_sort_key, overlaps_training_mode
from lit_srm.envs.dmc.modes import MODE_NAMES, load_mode, parse_mode_names
from lit_srm.envs.dmc.procedural import VoronoiBackground, WaveBackground
from lit_srm.envs.settings import EnvSettings
from lit_srm.errors import UserError
from lit_srm.runs.media import write_video
from tests.support import get_shared_path

WALKER = EnvSettings("walker-walk")


@pytest.fixture
def official_assets():
    os.environ["LIT_SRM_ASSETS"] = str(get_shared_path("data/dmcgb"))


def test_parse_mode_names_normalizes_and_rejects_invalid_names():
    assert parse_mode_names(" Train, COLOR-hard,train,") == ["train", "color_hard"]
    assert parse_mode_names(["official", "folder_hard:a,b"])[3:] == ["video_hard", "folder_hard:a,b"]
    for invalid_name, expected in [
        ("", "at least one"),
        ("folder_hard", "PATH"),
        ("train:x", "PATH"),
        ("vidoe_hard", "nearest"),
    ]:
        with pytest.raises(UserError, match=expected):
            parse_mode_names(invalid_name)


@pytest.mark.usefixtures("official_assets")
def test_modes_have_unique_labels_and_sample_without_replacement():
    # Some easy videos are missing from the shared data, and no hard one is.
    names = [name for name in MODE_NAMES if not name.endswith(("video_easy", "video_hard_partial"))]
    modes = [load_mode(name, WALKER) for name in names]
    assert len({mode.label for mode in modes}) == len(modes)
    for mode in modes:
        appearance_count = {"train": 1}.get(
            mode.label, 6 if "partial" in mode.label and "color" not in mode.label else 100
        )
        assert (
            len({mode.get_appearance(episode) for episode in range(appearance_count)})
            == len(mode.appearances)
            == appearance_count
        )


@pytest.mark.usefixtures("official_assets")
@pytest.mark.parametrize("level", ["easy", "hard"])
def test_generated_palettes_match_official_distribution(level):
    official, generated = (
        np.array([appearance.palette for appearance in load_mode(f"{kind}color_{level}", WALKER).appearances])
        for kind in ("", "builtin_")
    )
    assert np.abs(generated.mean(0) - official.mean(0)).max() < 0.08
    assert generated.std(0).mean() == pytest.approx(official.std(0).mean(), rel=0.1)
    assert not np.isin(generated[:, 2], official[:, 2]).all(1).any()


@pytest.mark.usefixtures("official_assets")
def test_incomplete_video_set_requires_partial_mode():
    with pytest.raises(UserError, match=r"video3.mp4 is missing.*\(video_easy_partial, dmcgb2_video_easy_partial"):
        load_mode("video_easy", WALKER)
    assert load_mode("video_easy_partial", WALKER).label.startswith("video_easy_partial_6of10_")
    assert load_mode("video_hard_partial", WALKER).label == "video_hard"


def test_builtin_modes_match_earlier_releases():
    """Scores that different releases store under the same label must be comparable."""
    means = [next(kind(7).iter_frames(48)).mean() for kind in (WaveBackground, VoronoiBackground)]
    colors = np.round(
        [load_mode("builtin_color_hard", WALKER).get_appearance(episode).palette for episode in range(9)], 6
    )
    assert means == pytest.approx([123.78, 122.73], abs=0.05)
    assert hashlib.sha256(colors.tobytes()).hexdigest()[:8] == "7bb37858"


@pytest.mark.parametrize(("domain", "pan", "tilts"), [("walker", 10, (-10, 10)), ("finger", 6, (-6, 12))])
@pytest.mark.parametrize(("level", "roll", "scale"), [("easy", 90, 1.5), ("hard", 180, 1)])
def test_camera_rotations_match_dmcgb2_limits(domain, pan, tilts, level, roll, scale):
    rotate, shift, rotate_shift = (
        np.array(
            [
                appearance.camera_rotation
                for appearance in load_mode(f"{kind}_{level}", EnvSettings(f"{domain}-any")).appearances
            ]
        )
        for kind in ("rotate", "shift", "rotate_shift")
    )
    assert rotate[:, 2] == pytest.approx(np.linspace(-roll, roll, 100))
    assert not rotate[:, :2].any()
    assert not shift[:, 2].any()
    assert np.array_equal(rotate_shift, rotate + shift)
    edges = [(0, -pan), (0, pan), (1, tilts[0]), (1, tilts[1])]
    # Each edge has 25 points, and the corner that the next edge starts from.
    assert [np.isclose(shift[:, axis] * scale, limit).sum() for axis, limit in edges] == [26] * 4


def test_user_video_mode_is_labeled_by_content_and_reports_corrupt_file():
    Path("my clips/more").mkdir(parents=True)
    noise = np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), dtype=np.uint8)
    write_video(Path("my clips/more/A.MP4"), noise, 32)
    Path("my clips/._A.mp4").write_text("left by macOS")
    Path("my clips/notes.txt").write_text("no video")
    shutil.copytree("my clips/more", "my clips/.Trash")
    assert len(load_mode("folder_hard:my clips", WALKER).appearances) == 1
    label = load_mode("folder_hard:my clips", WALKER, 1).label
    assert label.startswith("folder_hard_my_clips_")
    shutil.copy("my clips/more/A.MP4", "my clips/b.mp4")
    assert load_mode("folder_hard:my clips", WALKER).label != label
    Path("my clips/b.mp4").write_bytes(Path("my clips/b.mp4").read_bytes()[:900])
    with pytest.raises(UserError, match=r"b\.mp4 cannot be decoded"):
        load_mode("folder_easy:my clips", WALKER)


def test_directory_mode_takes_still_images_and_frame_directories():
    Path("backgrounds/clip").mkdir(parents=True)
    for name, level in [("clip/2.png", 20), ("clip/10.png", 100), ("photo.png", 200)]:
        Image.new("L", (9, 5), level).save(Path("backgrounds", name))
    iterators = [item.background.iter_frames(4) for item in load_mode("folder_easy:backgrounds", WALKER).appearances]
    assert [[next(frames).mean() for _ in range(3)] for frames in iterators] == [[20, 100, 20], [200, 200, 200]]


@pytest.mark.parametrize(("level", "max_roll", "scale"), [("easy", 90, 1.5), ("hard", 180, 1)])
def test_dmcgb2_poses_match_the_authors_end_points_and_pairing(level, max_roll, scale):
    rotate, shift, rotate_shift = (
        np.array([item.camera_rotation for item in load_mode(name, EnvSettings("finger-spin")).appearances])
        for name in (f"dmcgb2_{kind}_{level}" for kind in ("rotate", "shift", "rotate_shift"))
    )
    assert rotate[:, 2] == pytest.approx(np.linspace(-max_roll, max_roll, 100, endpoint=False))
    corners = np.array([(-6, -6), (6, -6), (6, 12), (-6, 12), (-6, -6)]) / scale
    edges = [np.linspace(corners[edge], corners[edge + 1], 25, endpoint=False) for edge in range(4)]
    assert shift[:, :2] == pytest.approx(np.concatenate(edges))
    assert np.array_equal(rotate_shift, rotate + shift)


def test_geometric_modes_match_earlier_releases():
    poses = [load_mode("rotate_shift_easy", WALKER).get_appearance(episode).camera_rotation for episode in range(3)]
    assert np.array(poses) == pytest.approx(
        np.array([[6.667, -0.8, -84.545], [6.133, 6.667, 13.636], [1.867, 6.667, -26.364]]), abs=1e-3
    )


@pytest.mark.usefixtures("official_assets")
def test_dmcgb2_color_video_pairs_each_palette_with_the_next_video_and_keeps_the_floor():
    color_video, color, video = (
        load_mode(name, WALKER).appearances for name in ("dmcgb2_color_video_hard", "color_hard", "dmcgb2_video_hard")
    )
    assert [item.palette for item in color_video] == [item.palette for item in color]
    assert [item.screen_video.video.path.stem for item in color_video] == [f"video{i % 100}" for i in range(1, 101)]
    assert (color_video[0].hides_floor, video[0].hides_floor) == (False, True)
    assert len(parse_mode_names("dmcgb2")) == 12


def test_composed_mode_applies_each_components_episode():
    (name,) = parse_mode_names("shift_easy+Rotate-Hard + builtin_color_hard")
    mode = load_mode(name, WALKER)
    assert mode.label == "builtin_color_hard+rotate_hard+shift_easy"
    for episode in (0, 7, 150):
        color, rotate, shift = (load_mode(part, WALKER).get_appearance(episode) for part in name.split("+"))
        assert mode.get_appearance(episode).palette == color.palette
        assert mode.get_appearance(episode).camera_rotation == (*shift.camera_rotation[:2], rotate.camera_rotation.roll)
    assert not load_mode(name, EnvSettings("reacher-easy")).appearances


def test_plus_in_a_path_composes_only_before_a_mode_name():
    assert parse_mode_names("folder_hard:c++/a+b") == ["folder_hard:c++/a+b"]
    assert parse_mode_names("rotate_easy+folder_hard:a+b+shift_easy") == ["folder_hard:a+b+rotate_easy+shift_easy"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("color_hard+color_easy", "color_easy conflicts with color_hard: both set the color"),
        ("color_hard+color_hard", "color_hard conflicts with color_hard"),
        ("video_hard+folder_easy:x", "folder_easy:x conflicts with video_hard: both set the background"),
        ("rotate_easy+distracting_0.1:x", "distracting_0.1:x conflicts with rotate_easy: both set the roll"),
        ("color_hard+video_easy", "video_easy conflicts with color_hard: its chroma key"),
        ("official+rotate_easy", "official cannot be composed"),
        ("color_hard+", r"invalid mode 'color_hard\+': \+ needs a mode on each side"),
    ],
)
def test_conflicting_composition_is_rejected_by_name(name, expected):
    with pytest.raises(UserError, match=expected):
        parse_mode_names(name)


@pytest.mark.usefixtures("official_assets")
@pytest.mark.parametrize(
    "name", ["color_hard", "builtin_video_easy", "shift_easy", "dmcgb2_color_easy+rotate_easy", "distracting_color_0.1"]
)
def test_generated_training_appearances_are_reproducible_and_never_test_appearances(name):
    mode = load_mode(name, WALKER)
    appearances = {mode.get_training_appearance(seed, episode) for seed in (0, 1) for episode in range(50)}
    assert len(appearances) == 100
    assert pickle.loads(pickle.dumps(mode)).get_training_appearance(1, 7) == mode.get_training_appearance(1, 7)
    assert appearances.isdisjoint(map(mode.get_appearance, range(100)))


@pytest.mark.usefixtures("official_assets")
@pytest.mark.parametrize(
    ("name", "training_count", "held_out_count"),
    [("video_hard", 50, 50), ("dmcgb2_color_video_hard", 50, 50), ("video_easy_partial", 6, 0)],
)
def test_training_withholds_the_first_test_videos_of_a_large_set(name, training_count, held_out_count):
    mode = load_mode(name, WALKER)
    training_videos, test_videos = (
        {appearance.background or appearance.screen_video for appearance in appearances}
        for appearances in (
            (mode.get_training_appearance(0, episode) for episode in range(400)),
            map(mode.get_appearance, range(50)),
        )
    )
    assert (len(training_videos), len(test_videos - training_videos)) == (training_count, held_out_count)
    assert load_mode("train", WALKER).get_training_appearance(3, 4) == TRAINING_APPEARANCE


def test_labels_reveal_overlap_with_training_mode_and_color_changes():
    labels = [
        "train",
        "color_hard+adapt",
        "color_hard+rotate_easy",
        "shift_easy",
        "dmcgb2_color_video_easy_partial_6of10_0123abcd",
        "distracting_0.05",
        "distracting_0.1_partial_3of4_0123abcd",
        "distracting_camera_0.1",
        "folder_hard_color_rotate_0123abcd",
    ]
    assert sorted(labels[1:] + labels[:1], key=get_label_sort_key) == labels
    for training_mode, expected_indices in [
        ("train", []),
        ("builtin_color_easy", [1, 2, 4, 5, 6]),
        ("rotate_hard", [2, 5, 6, 7]),
        ("folder_easy:shift/color", [4, 5, 6, 8]),
    ]:
        assert [i for i, label in enumerate(labels) if overlaps_training_mode(label, training_mode)] == expected_indices
    assert [index for index, label in enumerate(labels) if not changes_colors(label)] == [0, 3, 7]
