"""The laws of the Distracting Control Suite, and the loading of its modes."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lit_srm.envs.dmc.appearance import Distraction
from lit_srm.envs.dmc.davis import CLIP_NAMES
from lit_srm.envs.dmc.distractions import CameraWalk, ClipPlayback, ColorWalk
from lit_srm.envs.dmc.mode_names import DISTRACTING_MODES
from lit_srm.envs.dmc.modes import load_mode, parse_mode_names
from lit_srm.envs.settings import EnvSettings
from lit_srm.errors import UserError

WALKER = EnvSettings("walker-walk")


def write_davis(clip_names, frame_count=3):
    for name in clip_names:
        directory = Path("DAVIS/JPEGImages/480p", name)
        directory.mkdir(parents=True)
        for index in range(frame_count):
            Image.new("RGB", (16, 9), (40 * index,) * 3).save(directory / f"{index:05}.jpg")


def record_ticks(process, read_state, tick_count):
    states = [read_state(process)]
    for _ in range(tick_count):
        process.tick()
        states.append(read_state(process))
    return np.array(states)


def read_camera_state(walk):
    x, y, z = walk.offset
    return math.hypot(x, y, z), math.atan2(y, x), math.atan2(math.hypot(x, y), z), walk.roll


def test_color_walk_starts_uniformly_and_takes_clipped_gaussian_steps():
    default_colors = np.tile([0.1, 0.5, 0.95], (2000, 1))
    low, high = np.array([0, 0.3, 0.75]), np.array([0.3, 0.7, 1])
    colors = record_ticks(ColorWalk(Distraction(0.2, 1, (0,)), default_colors), lambda walk: walk.colors, 20)
    assert colors.min((0, 1)) == pytest.approx(low)
    assert colors.max((0, 1)) == pytest.approx(high)
    assert colors[0].mean(0) == pytest.approx((low + high) / 2, abs=0.01)
    assert colors[0].std(0) == pytest.approx((high - low) / 12**0.5, rel=0.05)
    steps = np.diff(colors, axis=0)
    assert steps[np.abs(colors[:-1] - (low + high) / 2) < 0.05].std() == pytest.approx(0.03 * 0.2, rel=0.03)
    assert abs(np.corrcoef(steps[0].T)[0, 1]) < 0.1


def test_clip_playback_reverses_at_both_ends_and_repeats_last_frame():
    sequences = {
        tuple(record_ticks(ClipPlayback(Distraction(0.1, 1, (seed,)), 3), lambda clip: clip.frame_index, 6).tolist())
        for seed in range(60)
    }
    assert sequences == {
        (0, 1, 2, 2, 1, 0, 1),
        (0, 0, 1, 2, 2, 1, 0),
        (1, 2, 2, 1, 0, 1, 2),
        (1, 0, 1, 2, 2, 1, 0),
        (2, 2, 1, 0, 1, 2, 2),
        (2, 1, 0, 1, 2, 2, 1),
    }


def test_static_camera_is_uniform_within_its_limits_and_above_the_horizon():
    # The radius is 2, the azimuth -90° and the polar angle 80°.
    offset, angle = 2 * np.array([0, -math.sin(math.radians(80)), math.cos(math.radians(80))]), 0.3 * math.pi / 2
    walks = [CameraWalk(Distraction(0.3, None, (seed,)), offset, is_overhead=False) for seed in range(500)]
    low = np.array([2 * 0.85, -math.pi / 2 - angle, math.radians(80) - angle, -angle])
    high = np.array([2 * 1.45, -math.pi / 2 + angle, math.pi / 2, angle])
    fractions = (np.array([read_camera_state(walk) for walk in walks]) - low) / (high - low)
    assert np.abs(np.sort(fractions, 0) - np.linspace(0, 1, 500)[:, None]).max() < 0.08
    assert 0 <= fractions.min() <= fractions.max() <= 1


def test_dynamic_camera_respects_its_limits_top_speeds_and_noise():
    intensity, radius, angle = 0.2, 2, 0.2 * math.pi / 2
    walk = CameraWalk(Distraction(intensity, 1, (0,)), np.array([0, -radius, 0.0]), is_overhead=False)
    states = record_ticks(walk, lambda walk: (*read_camera_state(walk), *walk.offset), 8000)
    low = np.array([0.9 * radius, -math.pi / 2 - angle, math.pi / 2 - angle, -angle])
    high = np.array([1.3 * radius, -math.pi / 2 + angle, math.pi / 2, angle])
    assert states[:, :4].min(0) == pytest.approx(low)
    assert states[:, :4].max(0) == pytest.approx(high)
    is_interior = ((states[:, :4] > low + 1e-9) & (states[:, :4] < high - 1e-9))[2:]
    for columns, limits, max_speed, noise_std in [
        (slice(4, 7), slice(0, 3), 0.4 * intensity * radius / 4, 0.1 * intensity * radius / 4),
        (slice(3, 4), slice(3, 4), intensity * math.pi / 50, intensity * math.pi / 300),
    ]:
        velocities = np.diff(states[:, columns], axis=0)
        speeds = np.linalg.norm(velocities, axis=1)
        assert speeds.max() == pytest.approx(max_speed, rel=0.02)
        is_unclipped = is_interior[:, limits].all(1) & (speeds[:-1] < 0.4 * max_speed)
        assert np.diff(velocities, axis=0)[is_unclipped].std() == pytest.approx(noise_std, rel=0.1)


@pytest.mark.parametrize(("offset", "is_overhead"), [((0, -2, 0.7), False), ((0, 0, 0.75), True)])
def test_camera_aims_at_target_and_rolls_about_its_axis(offset, is_overhead):
    target = np.array([0.01, 0.02, 0.03])
    for seed in range(20):
        walk = CameraWalk(Distraction(0.5, 1, (seed,)), np.array(offset), is_overhead)
        orientation, direction = walk.compute_orientation(target), target - walk.offset
        assert -orientation[:, 2] == pytest.approx(direction / np.linalg.norm(direction), abs=1e-3)
        assert orientation @ orientation.T == pytest.approx(np.eye(3), abs=1e-3)
        roll, walk.roll = walk.roll, 0
        unrolled = walk.compute_orientation(target)
        assert orientation[:, 0] @ unrolled[:, :2] == pytest.approx([math.cos(roll), math.sin(roll)], abs=1e-3)
        # The overhead camera turns about a horizontal axis, and any other keeps the horizon level.
        assert (unrolled[1, 0] - unrolled[0, 1] if is_overhead else unrolled[2, 0]) == pytest.approx(0, abs=1e-12)


def test_levels_select_intensity_tick_period_and_first_clips():
    write_davis(CLIP_NAMES["train"] + CLIP_NAMES["val"], frame_count=1)
    names = parse_mode_names("distracting:DAVIS,distracting_easy_static:DAVIS,distracting_medium_dynamic_val:DAVIS")
    expected_levels = [
        *((intensity, 2, count) for intensity, count in {0.025: 2, 0.05: 2, 0.1: 4, 0.15: 6, 0.2: 8}.items()),
        *((intensity, 2, 60) for intensity in (0.3, 0.4, 0.5)),
        (0.1, None, 4),
        (0.2, 1, 8),
    ]
    for name, (intensity, tick_period, clip_count) in zip(names, expected_levels, strict=True):
        mode = load_mode(name, WALKER)
        appearances = [mode.get_appearance(episode) for episode in range(2 * clip_count)]
        assert mode.label.rpartition("_")[0] == name.removesuffix(":DAVIS")
        assert {appearance.camera_distraction[:2] for appearance in appearances} == {(intensity, tick_period)}
        assert len({appearance.camera_distraction for appearance in appearances}) == 2 * clip_count
        clip_names = sorted({appearance.sky_clip.name for appearance in appearances})
        assert clip_names == CLIP_NAMES["val" if "_val" in name else "train"][:clip_count]


def test_single_distractions_equal_those_of_the_full_mode():
    names = "distracting_camera_0.2+distracting_color_0.2+builtin_distracting_background_0.2,builtin_distracting_0.2"
    composed, full = (load_mode(name, WALKER) for name in parse_mode_names(names))
    assert all(composed.get_appearance(episode) == full.get_appearance(episode) for episode in range(20))


def test_builtin_training_clips_are_separate_from_every_test_clip():
    test_clips = {appearance.sky_clip for appearance in load_mode("builtin_distracting_0.5", WALKER).appearances}
    mode = load_mode("builtin_distracting_0.1", WALKER)
    training_clips = {mode.get_training_appearance(0, episode).sky_clip for episode in range(50)}
    assert (len(test_clips), len(training_clips), test_clips & training_clips) == (60, 4, set())


def test_davis_directory_may_be_any_level_and_missing_clips_change_the_label():
    write_davis(["bear", "bmx-bumps", "boat"])
    Path("DAVIS/JPEGImages/480p/bear/._00000.jpg").write_text("left by macOS")
    Path("DAVIS/JPEGImages/480p/boxing-fisheye").mkdir()
    paths = [".", *itertools.accumulate(["DAVIS", "/JPEGImages", "/480p"])]
    (label,) = {load_mode(f"distracting_0.05:{path}", WALKER, None).label for path in paths}
    fingerprint = label.removeprefix("distracting_0.05_")
    assert load_mode("distracting_0.1:DAVIS", WALKER).label == f"distracting_0.1_partial_3of4_{fingerprint}"


@pytest.mark.parametrize("name", ["distracting_0.05", "distracting_0.1"], ids=["complete", "partial"])
def test_davis_label_depends_on_content_resolution_and_frame_count_but_not_on_the_path(name):
    write_davis(["bear", "bmx-bumps"])
    labels = [load_mode(f"{name}:DAVIS", WALKER).label]
    Path("DAVIS").rename("moved")
    assert load_mode(f"{name}:moved", WALKER).label == labels[0]
    for index, size in ((2, (16, 9)), (2, (32, 18)), (3, (16, 9))):
        Image.new("RGB", size, "red").save(f"moved/JPEGImages/480p/bear/{index:05}.jpg")
        labels.append(load_mode(f"{name}:moved", WALKER).label)
    assert len(set(labels)) == 4


def test_invalid_davis_directory_is_rejected_when_loaded():
    with pytest.raises(UserError, match=r"distracting_0\.1: .*DAVIS is not a directory"):
        load_mode("distracting_0.1:DAVIS", WALKER)
    write_davis(["bear"])
    with pytest.raises(UserError, match="none of the mode's 4 DAVIS 2017 clips, such as bike-packing"):
        load_mode("distracting_0.1_val:DAVIS", WALKER)
    Path("DAVIS/JPEGImages/480p/bear/00002.jpg").write_bytes(b"")
    for episode_count in (1, None):
        with pytest.raises(UserError, match=r"00002\.jpg cannot be decoded"):
            load_mode("distracting_0.1:DAVIS", WALKER, episode_count)


def test_every_distracting_name_parses_with_a_path_only_if_it_reads_davis():
    for name, spec in DISTRACTING_MODES.items():
        valid_name, invalid_name = (f"{name}:x", name) if spec.clip_source in ("train", "val") else (name, f"{name}:x")
        assert parse_mode_names(valid_name) == [valid_name]
        with pytest.raises(UserError, match="PATH"):
            parse_mode_names(invalid_name)
