import pytest
import torch

from tests.support import build_module_and_batches


@pytest.mark.parametrize("algo", ["drq", "drqv2"])
@pytest.mark.parametrize(("arguments", "expected"), [([], 100), (["--model.q_reduction=mean"], 200)])
def test_target_and_actor_loss_reduce_both_heads(algo, arguments, expected):
    _, module, batches = build_module_and_batches([f"--algo={algo}", *arguments])
    algorithm = module.algorithm
    for critic in (algorithm.critic, algorithm.target_critic):
        for head, q_value in zip(critic.heads, (300, 100), strict=True):
            torch.nn.init.zeros_(head[-1].weight)
            torch.nn.init.constant_(head[-1].bias, q_value)
    views = algorithm.build_views(next(batches))
    algorithm.compute_q_values(views)
    features = views.cache["critic_features"]
    # The tolerance covers SAC's entropy term.
    assert algorithm.compute_next_value(features, features).tolist() == pytest.approx([expected] * 4, abs=1)
    assert algorithm.compute_actor_loss(views).item() == pytest.approx(-expected, abs=1)
