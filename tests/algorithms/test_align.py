"""`align`: poses, the examples that train the aligner, and its place in the policy."""

import math

import pytest
import torch

from lit_srm.batch import Spaces
from lit_srm.errors import UserError
from lit_srm.nets.aligner import Aligner
from lit_srm.nets.poses import build_poses, compose_poses, invert_poses, warp_by_poses
from lit_srm.runs.export import export_policy
from lit_srm.runs.policy_file import StoredAgent, get_policy_spec, load_policy
from lit_srm.testing.algorithms import check_algorithm
from tests.support import build_module_and_batches, parse_settings

SMALL_ARGS = ["--extensions=align", "--model.net.hidden=8", "--model.net.filters=4"]


def make_scene(size):
    """Return one frame of a blue sky above a darker floor, with an orange square at the center."""
    y, x = torch.meshgrid(*[torch.arange(size) - (size - 1) / 2] * 2, indexing="ij")
    blue, orange = torch.tensor([[0.2, 0.4, 0.6], [0.95, 0.65, 0.35]])[..., None, None]
    return torch.where((x.abs() < 2) & (y.abs() < 2), orange, blue * torch.where(y < 3, 1, 0.4))[None]


def set_constant_pose(aligner, first_pose, refinement_pose=(1, 0, 0, 0)):
    aligner.layers[-1].bias.data.copy_(torch.tensor([*first_pose, *refinement_pose]))


def test_warp_by_poses_matches_rot90_and_roll():
    images = torch.rand(1, 3, 8, 8)
    torch.testing.assert_close(
        warp_by_poses(images, torch.tensor([[0.0, 1, 0, 0]]), "nearest"), images.rot90(1, (2, 3))
    )
    shifted = warp_by_poses(images, torch.tensor([[1, 0, 0.5, 0]]), "nearest")
    torch.testing.assert_close(shifted[..., :-2], images[..., 2:])


def test_composed_pose_equals_consecutive_warps_and_inverse_cancels():
    images, (first, second) = torch.rand(1, 3, 16, 16), torch.tensor([[[0, 1, 0.125, 0]], [[-1, 0, 0.25, 0.125]]])
    consecutive = warp_by_poses(warp_by_poses(images, first, "nearest"), second, "nearest")
    composed = warp_by_poses(images, compose_poses(first, second), "nearest")
    torch.testing.assert_close(composed[..., 4:12, 4:12], consecutive[..., 4:12, 4:12])
    poses = build_poses(*torch.randn(3, 5))
    torch.testing.assert_close(compose_poses(poses, invert_poses(poses)), torch.tensor([[1.0, 0, 0, 0]] * 5))


@pytest.mark.parametrize("size", [4, 47, 84])
def test_aligner_resamples_all_frames_only_above_one_pixel_of_48(size):
    aligner, observations = Aligner(size, 2), torch.rand(2, 9, size, size)
    set_constant_pose(aligner, (1, 0, 0.9 / 24, 0), refinement_pose=(0, 1, 0, 0))
    assert aligner(observations).equal(observations)
    set_constant_pose(aligner, (0, 3, 0, 0))
    torch.testing.assert_close(aligner(observations), observations.rot90(1, (2, 3)), atol=1e-4, rtol=0)


def test_aligner_learns_poses_of_frames_without_padding():
    torch.manual_seed(0)
    algorithm = parse_settings(*SMALL_ARGS, "--env.size=24", "--model.net.aligner=8").build_algorithm(Spaces(9, 24, 2))
    align = algorithm.extensions["align"]
    optimizer = torch.optim.Adam(align.online_aligner.parameters(), 3e-3, fused=True)
    for _ in range(400):
        optimizer.zero_grad()
        align.compute_pose_error(*align.build_examples(make_scene(24).expand(16, -1, -1, -1))).backward()
        optimizer.step()
    angles = torch.linspace(-math.pi, math.pi, 50)
    expected = build_poses(angles, *(0.8 * torch.rand(2, 50) - 0.4))
    # A scene of twice the size has half the relative translation, and its central crop needs no padding.
    camera_poses = invert_poses(expected) * torch.tensor([1, 1, 0.5, 0.5])
    frames = warp_by_poses(make_scene(48).expand(50, -1, -1, -1), camera_poses, "bilinear")[..., 12:36, 12:36]
    poses = align.online_aligner.refine_poses(frames, align.online_aligner.estimate_poses(frames))
    assert (poses - expected)[:, :2].norm(dim=1).median() < math.radians(10)
    assert 12 * (poses - expected)[:, 2:].norm(dim=1).median() < 1.5


def test_preview_shows_examples_and_their_alignment():
    torch.manual_seed(0)
    algorithm = parse_settings(*SMALL_ARGS).build_algorithm(Spaces(9, 48, 2))
    images = algorithm.build_preview_images(make_scene(48).expand(40, -1, -1, -1))

    def get_centered_fraction(name):
        red, _, blue = images[name][..., 23, 23].T
        return (red > blue).float().mean()

    assert get_centered_fraction("aligner's input") < 0.7 < 0.8 < get_centered_fraction("ideally aligned")


def test_examples_are_sampled_without_the_weak_shift():
    _, module, batches = build_module_and_batches(["--algo=drq", *SMALL_ARGS])
    frames, *later_batches = (batch.extras.get("unshifted") for batch in batches)
    assert frames.shape == (32, 3, 48, 48)
    assert len(frames.unique(dim=0)) <= 9, "the buffer has 9 transitions, so more distinct frames imply a shift"
    assert later_batches == [None] * 3
    assert not any(parameter.requires_grad for parameter in module.algorithm.policy.aligner.parameters())


def build_rotating_agent():
    """Return an agent whose aligner rotates by 90 degrees, stacks, and the actions for the rotated stacks."""
    algorithm = parse_settings("--algo=drq", *SMALL_ARGS).build_algorithm(Spaces(9, 48, 2))
    policy, stacks = algorithm.policy, torch.randint(256, (3, 9, 48, 48), dtype=torch.uint8)
    expected = policy.act(stacks.rot90(1, (2, 3)).numpy())
    assert policy.act(stacks.numpy()) != pytest.approx(expected, abs=1e-3)
    set_constant_pose(policy.aligner, (0, 1, 0, 0))
    return StoredAgent(algorithm.state_dict(), get_policy_spec(policy), "", None), stacks.numpy(), expected


def test_stored_policy_aligns_except_in_exploration(tmp_path):
    agent, stacks, expected = build_rotating_agent()
    agent.save_policy(tmp_path / "policy.safetensors")
    policy = load_policy(tmp_path / "policy.safetensors")
    assert policy.act(stacks) == pytest.approx(expected, abs=1e-3)
    policy.aligner.register_forward_pre_hook(lambda *_: pytest.fail("exploration called the aligner"))
    assert policy.act(stacks, explore=True).shape == expected.shape


@pytest.mark.slow
def test_onnx_policy_aligns(tmp_path):
    import onnxruntime

    agent, stacks, expected = build_rotating_agent()
    (actions,) = onnxruntime.InferenceSession(export_policy(agent, tmp_path)[1]).run(None, {"stacks": stacks})
    assert actions == pytest.approx(expected, abs=1e-3)


def test_robust_with_align_passes_contract_checks():
    check_algorithm("decqn", {"model.net.hidden": 8, "augment.overlay.pool_size": 1}, ["robust", "align"])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--extensions=align", "--model.net.aligner=0"], "model.net.aligner"),
        (["--model.net.aligner=8"], "model.net.aligner"),
        (["--extensions=align", "--extension.align.max_roll=270"], "extension.align.max_roll"),
        (["--extensions=align", "--extension.align.max_shift=13"], "extension.align.max_shift"),
    ],
)
def test_align_rejects_invalid_settings(arguments, expected):
    with pytest.raises(UserError, match=expected):
        parse_settings(*arguments).build_algorithm(Spaces(9, 48, 2))
