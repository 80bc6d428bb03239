"""`robust`: its target masks, its composite images, and the inputs of each loss."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lit_srm.algorithms.extensions.color_key import compute_foreground_masks
from lit_srm.algorithms.extensions.composite import BackgroundCompositor
from lit_srm.algorithms.extensions.robust import RobustSettings
from lit_srm.augment.overlay import Overlay
from lit_srm.batch import Spaces
from lit_srm.envs.dmc.env import DMControlEnv
from lit_srm.errors import UserError
from lit_srm.nets.segmenter import Segmenter
from tests.support import build_module_and_batches, parse_settings


def make_bar_images(image_count, size=24):
    """Return images of an orange bar on a blue background that darkens toward the top, and the bar's masks."""
    shade = torch.linspace(0.3, 1, size)[:, None].expand(size, size)
    column = torch.randint(2, size - 4, (image_count, 1, 1, 1))
    bar_mask = ((torch.arange(size) - column).abs() < 2) & (shade > 0.6) & (shade < 0.9)
    blue, orange = torch.tensor([[0.2, 0.4, 0.6], [0.95, 0.65, 0.35]])[..., None, None]
    return torch.where(bar_mask, orange, blue * shade), bar_mask


@pytest.mark.parametrize("task", ["walker-stand", "ball_in_cup-catch"])
def test_foreground_masks_match_simulator_segmentation(task):
    env = DMControlEnv(parse_settings(f"--task={task}").env)
    predicted_mask = compute_foreground_masks(torch.from_numpy(env.reset([0]).obs[None]) / 255)[0, -1].numpy()
    geoms = env.physics.render(48, 48, camera_id=0, segmentation=True)[..., 0]
    body = (geoms >= 0) & (env.physics.model.geom_bodyid[geoms.clip(0, env.physics.model.ngeom - 1)] > 0)
    env.close()
    dilated_body = torch.max_pool2d(torch.from_numpy(body)[None].float(), 3, 1, 1)[0].numpy() > 0
    assert np.mean(predicted_mask[body] > 0) > 0.9
    assert predicted_mask[~dilated_body].sum() < 0.1 * predicted_mask.sum()


def test_compositor_preserves_foreground_and_replaces_background():
    frames, bar_mask = make_bar_images(400)
    compositor = BackgroundCompositor(Overlay(pool_size=16, side=32), RobustSettings(recolour=0))
    changed = (compositor(frames, compute_foreground_masks(frames)) - frames).abs().amax(1, keepdim=True) > 1e-6
    assert not changed[bar_mask].any()
    assert changed[~bar_mask].float().mean() == pytest.approx(compositor.settings.picture_share, abs=0.08)
    compositor.settings = replace(compositor.settings, recolour=0.6)
    changed = (compositor(frames, compute_foreground_masks(frames)) - frames).abs().amax(1, keepdim=True) > 1e-6
    assert changed[bar_mask].float().mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("size", [12, 47, 48, 84])
def test_segmenter_preserves_size_and_processes_frames_independently(size):
    segmenter, observations = Segmenter(size, 4), torch.rand(2, 9, size, size)
    assert segmenter(observations).shape == (2, 3, size, size)
    torch.testing.assert_close(segmenter(observations)[:, 1:2], segmenter(observations[:, 3:6]))


def test_segmenter_generalizes_from_composites_to_unseen_background():
    torch.manual_seed(0)
    segmenter, compositor = Segmenter(24, 8), BackgroundCompositor(Overlay(pool_size=16, side=32), RobustSettings())
    optimizer = torch.optim.Adam(segmenter.parameters(), 1e-2)
    for _ in range(250):
        target_masks = compute_foreground_masks(frames := make_bar_images(16)[0])
        optimizer.zero_grad()
        torch.binary_cross_entropy_with_logits(
            segmenter.compute_logits(compositor(frames, target_masks)), target_masks
        ).mean().backward()
        optimizer.step()
    frames, bar_mask = make_bar_images(16)
    stripes = torch.rand(16, 3, 4, 1).repeat_interleave(6, 2)

    def compute_iou(segment):
        predicted_mask = segment(torch.where(bar_mask, frames, stripes)) > 0.5
        return (predicted_mask & bar_mask).sum() / (predicted_mask | bar_mask).sum()

    assert compute_iou(compute_foreground_masks) < 0.5 < 0.7 < compute_iou(segmenter)


def test_robust_trains_on_key_masks_and_acts_on_predicted_masks():
    _, module, batches = build_module_and_batches(["--algo=robust"])
    robust, batch = module.algorithm, next(batches)
    segmenter_parameters = set(robust.policy.segmenter.parameters())
    assert [
        phase.name for phase in robust.prepare_phases() if segmenter_parameters & set(getattr(phase, "parameters", ()))
    ] == ["aux"]
    views = robust.build_views(batch)
    torch.testing.assert_close(views.weak.next_obs, compute_foreground_masks(batch.next_obs / 255))
    robust.policy.segmenter.head[-2].bias.data.fill_(-1e4)
    first, second = robust.policy.act(batch.obs[:2].numpy())
    assert first == pytest.approx(second, abs=1e-6), "with an empty mask, the action must not depend on the input"


def test_robust_strong_view_is_segmenter_output():
    _, module, batches = build_module_and_batches(["--algo=robust", "--aug=flip@1"])
    robust, batch = module.algorithm, next(batches)
    torch.testing.assert_close(robust.build_views(batch).strong.obs, robust.policy.segmenter(batch.obs.flip(3) / 255))
    assert robust.loss_views.critic == ("weak", "strong")


def test_composite_trains_on_rgb_frames_with_replaced_backgrounds():
    _, module, batches = build_module_and_batches(["--algo=composite", "--model.recolour=0", "--model.picture_share=1"])
    composite, batch = module.algorithm, next(batches)
    frames, bar_mask = make_bar_images(3 * len(batch.obs), 48)
    views = composite.build_views(replace(batch, obs=(255 * frames).byte().view(batch.obs.shape)))
    changed = (views.strong.obs - views.weak.obs).reshape(frames.shape).abs().amax(1, keepdim=True) > 1e-6
    assert not changed[bar_mask].any()
    assert changed[~bar_mask].float().mean() > 0.99
    assert not composite.uses_segmenter
    assert composite.loss_views.critic == ("weak", "strong")


def test_robust_uses_generated_images_in_paper_preset():
    assert parse_settings("--algo=robust", "--preset=paper").augment["overlay"]["pictures"] == "generated"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--algo=robust", "--algo_aug=conv"], "algo_aug must be overlay"),
        (["--algo=robust", "--model.net.segmenter=0"], "model.net.segmenter"),
        (["--algo=drq", "--model.net.segmenter=8"], "model.net.segmenter"),
        (["--algo=robust", "--model.aux_share=0"], "model.aux_share"),
    ],
)
def test_robust_rejects_invalid_settings(arguments, expected):
    with pytest.raises(UserError, match=expected):
        parse_settings(*arguments).build_algorithm(Spaces(9, 48, 2))


@pytest.mark.parametrize("shows_mistakes", [True, False])
def test_segmentation_loss_passes_predicted_masks_to_later_phases(shows_mistakes):
    _, module, batches = build_module_and_batches(
        ["--algo=robust", f"--model.shows_mistakes={shows_mistakes}", "--model.aux_share=0.5"]
    )
    robust = module.algorithm
    views = robust.build_views(next(batches))
    labels = views.weak.obs.clone()
    robust.policy.segmenter.head[-2].bias.data.fill_(1e4)
    robust.prepare_phases()[0].loss_function(views)
    assert views.weak.obs[:2].equal(torch.ones_like(labels[:2]) if shows_mistakes else labels[:2])
    assert views.weak.obs[2:].equal(labels[2:])
    assert not views.weak.obs.requires_grad
