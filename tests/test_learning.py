import pytest

from tests.support import run_fit
from tests.toy_env import RETURN_THRESHOLD, TOY_ARGUMENTS

pytestmark = pytest.mark.usefixtures("fast_toy_runs")
LEARNING_ARGUMENTS = [*TOY_ARGUMENTS, "--frames=200", "--data.n_step=1", "--model.discount=0.5"]


@pytest.mark.parametrize(
    ("algo", "arguments"),
    [("sac", []), ("drqv2", []), ("decqn", ["--data.priority_exponent=0.8"]), ("drq", ["--data.num_envs=2"])],
)
def test_learner_exceeds_the_return_of_any_policy_that_ignores_frames(algo, arguments):
    run = run_fit("run", f"--algo={algo}", *LEARNING_ARGUMENTS, *arguments)
    assert run.read_metadata()["scores"]["train"]["mean"] > RETURN_THRESHOLD
