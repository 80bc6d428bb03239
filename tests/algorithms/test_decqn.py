import itertools

import pytest
import torch

import lit_srm
from lit_srm.algorithms.decqn import DecQN
from lit_srm.algorithms.q_learner import QLearner
from lit_srm.envs.settings import load_env_settings
from lit_srm.errors import UserError
from lit_srm.nets.decoupled import DecoupledActor, DecoupledCritic
from lit_srm.nets.heads import TwinCritic
from lit_srm.nets.settings import NetSettings
from lit_srm.testing.algorithms import check_algorithm
from tests.support import build_module_and_batches, parse_settings

# A value, then three bins for each of two action dimensions. The advantages are (-2, -1, 3) and (0, 1, -1).
OUTPUTS = [10.0, 3.0, 4.0, 8.0, 0.0, 1.0, -1.0]


def build_constant_actor(outputs=OUTPUTS, action_dim=2, bin_count=3):
    actor = DecoupledActor(5, action_dim, NetSettings(projection=4, hidden=8, action_bins=bin_count))
    actor.layers[-1].weight.data.zero_()
    actor.layers[-1].bias.data = torch.tensor(outputs)
    return actor


@pytest.mark.parametrize(
    ("action", "expected"), [((1, 0), 12), ((-1, 1), 8.5), ((0, -1), 9.5), ((0.5, 0), 11), ((1, 0.25), 11.75)]
)
def test_q_is_value_plus_mean_advantage_and_linear_between_bins(action, expected):
    q_values = DecoupledCritic(build_constant_actor())(torch.zeros(1, 5), torch.tensor([action], dtype=torch.float32))
    assert q_values.tolist() == [[pytest.approx(expected)]]


@pytest.mark.parametrize("bin_count", [2, 3, 5])
def test_greedy_action_maximizes_q_over_all_combinations_of_bins(bin_count):
    actor = DecoupledActor(5, 3, NetSettings(projection=4, hidden=8, action_bins=bin_count))
    actions = torch.tensor(list(itertools.product(torch.linspace(-1, 1, bin_count).tolist(), repeat=3)))
    for features in torch.randn(8, 1, 5):
        q_values = DecoupledCritic(actor)(features.expand(len(actions), -1), actions)
        assert actor.compute_mode(features)[0].tolist() == actions[q_values.argmax()].tolist()


def test_exploration_samples_independent_softmax_distributions():
    actor = build_constant_actor()
    actor.temperature.fill_(2)
    torch.manual_seed(0)
    bins = (actor.sample_exploration_action(torch.zeros(20_000, 5)) + 1).long()
    frequencies = (3 * bins[:, 0] + bins[:, 1]).bincount().view(3, 3) / len(bins)
    expected = torch.outer(*(torch.tensor(OUTPUTS[1:]).view(2, 3) / 2).softmax(1))
    torch.testing.assert_close(frequencies, expected, atol=0.015, rtol=0)


@pytest.mark.parametrize("arguments", [[], ["--aug=conv", "--model.recipe=svea"]], ids=["plain", "svea"])
def test_loss_regresses_each_view_on_the_advantage_learning_target(arguments):
    settings = ["--model.gap_weight=0.3", "--model.discount=0.9", "--model.reward_scale=2", "--data.n_step=1"]
    _, module, batches = build_module_and_batches(["--algo=decqn", *settings, *arguments])
    algorithm = module.algorithm
    for parameter in algorithm.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    views = algorithm.build_views(next(batches))
    weak = views.weak
    weak.not_terminal[0] = 0

    def compute_greedy_q(encoder, critic, observations):
        features = encoder(observations)
        return critic(features, critic.actor.compute_mode(features))[:, 0]

    def compute_q(observations):
        return algorithm.critic(algorithm.encoder(observations), weak.action)[:, 0]

    with torch.no_grad():
        next_value = compute_greedy_q(algorithm.target_encoder, algorithm.target_critic, weak.next_obs)
        gap = compute_q(weak.obs) - compute_greedy_q(algorithm.encoder, algorithm.critic, weak.obs)
    target = 2 * weak.rewards[:, 0] + 0.9 * weak.not_terminal * next_value + 0.3 * gap
    expected = torch.stack([compute_q(view.obs) - target for view in (weak, views.strong)]).square().mean()
    loss, weights = algorithm.compute_critic_loss(views), list(algorithm.policy.parameters())
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights), atol=1e-4, rtol=1e-3
    )


def test_target_update_moves_encoder_and_heads_at_one_rate():
    _, module, _ = build_module_and_batches(["--algo=decqn", "--model.target_head_rate=0.25"])
    algorithm = module.algorithm
    targets = [*algorithm.target_encoder.parameters(), *algorithm.target_critic.parameters()]
    for parameter in targets:
        parameter.zero_()
    algorithm.build_phases()[-1].update_targets()
    torch.testing.assert_close(targets, [0.25 * parameter for parameter in algorithm.policy.parameters()])


@pytest.mark.parametrize(
    "argument", ["model.gap_weight=1", "model.temperature=-1", "model.net.action_bins=1", "model.actor_period=2"]
)
def test_invalid_setting_is_rejected_by_name(argument):
    with pytest.raises(UserError, match=argument.partition("=")[0]):
        parse_settings("--algo=decqn", f"--{argument}")


def test_quick2_inherits_the_sections_for_quick_and_has_its_own_budget():
    quick, quick2 = (
        lit_srm.load_config(preset=preset, algo="decqn", extensions=["robust"], task="walker-walk")
        for preset in ("quick", "quick2")
    )
    assert (quick2["model"], quick2["augment"], quick2["extension"]) == (
        quick["model"],
        quick["augment"],
        quick["extension"],
    )
    assert (quick["frames"], quick2["frames"]) == (160_000, 640_000)
    assert lit_srm.load_config(preset="quick2")["algo"] == "decqn"


@pytest.mark.parametrize(("preset", "action_repeat"), [("quick", 4), ("quick2", 8)])
def test_standalone_env_has_the_action_repeat_of_training(preset, action_repeat):
    config = lit_srm.load_config(preset=preset, task="ball_in_cup-catch")
    assert load_env_settings("ball_in_cup-catch", preset) == config.env
    assert (config.env.action_repeat, config.model.reward_scale) == (action_repeat, 1 / action_repeat)


class UnchangedDecQN(DecQN):
    pass


class GaussianDecQN(DecQN):
    actor_name = "gaussian"


class CriticOnlyLearner(QLearner):
    def build_critic(self):
        return TwinCritic(self.encoder.output_dim, self.spaces.actions, self.settings.net)

    def compute_next_value(self, online_features, target_features):
        return self.target_critic(target_features, self.actor.compute_mode(online_features)).amin(1)


@pytest.mark.parametrize("preset", ["quick", "quick2"])
def test_subclass_has_the_defaults_of_decqn(preset):
    base, subclass = (lit_srm.load_config(preset=preset, algo=algo) for algo in ("decqn", UnchangedDecQN))
    assert (subclass["model"], subclass["data"]) == (base["model"], base["data"])


@pytest.mark.parametrize(
    ("cls", "message"), [(CriticOnlyLearner, "no phase updates the actor"), (GaussianDecQN, "needs actor_name")]
)
def test_learner_that_cannot_train_its_actor_is_rejected(cls, message):
    with pytest.raises(UserError, match=message):
        check_algorithm(cls)
