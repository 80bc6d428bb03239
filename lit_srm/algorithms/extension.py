"""The interface of a method that adds to a learner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from lit_srm.algorithms.base import AdapterFactory
from lit_srm.algorithms.phases import Phase, Views
from lit_srm.algorithms.views import LossViews
from lit_srm.batch import Batch
from lit_srm.envs.settings import EnvSettings
from lit_srm.errors import require
from lit_srm.methods import get_extension_key
from lit_srm.nets.policy import Policy
from lit_srm.replay.buffer import ReplayBuffer
from lit_srm.resampling import CropWindow

if TYPE_CHECKING:
    from lit_srm.algorithms.q_learner import QLearner


@dataclass(frozen=True)
class ExtensionSettings:
    """An extension without settings."""

    def validate(self, section: str) -> None:
        """Raise `UserError` for an invalid value. `section` is the prefix of the fields' config keys."""


@dataclass(frozen=True)
class ExtensionSpec:
    """Describes an extension.

    Attributes:
        name: A built-in name, a registered name or a class path.
        is_part_of_algorithm: Whether `algo` selects it, as `curl` does. Its settings are then under `model`, and its
            phase is named `aux`.
    """

    name: str
    cls: type["Extension"]
    settings: ExtensionSettings
    is_part_of_algorithm: bool = False

    def __post_init__(self) -> None:
        self.settings.validate(self.section)

    @property
    def key(self) -> str:
        return get_extension_key(self.name)

    @property
    def section(self) -> str:
        return "model" if self.is_part_of_algorithm else f"extension.{self.key}"


class Extension(nn.Module):
    """Adds losses, phases or views to any `QLearner`. Every method has a neutral default.

    A subclass creates its networks in `setup`, and reads `self.learner` and `self.settings`. The learner calls each
    method on all of its extensions, in their order.

    Attributes:
        settings_class: The dataclass whose fields are the config keys under `extension.<name>`.
        phase_name: A name for its `GradientPhase`, unique among the learner's phases.
        compiles_views: Whether its `sample_extras` and `transform_views` can be passed through `torch.compile`.
        uses_segmenter: Whether it trains the policy's segmenter, so that the encoder's input is foreground masks.
        uses_aligner: Whether it trains the policy's aligner.
        requires_rgb_input: Whether it is incompatible with such an extension.
        replaces_overlay: Whether `select_augmentation` replaces the overlay, which only one extension can do.
        differentiates_actor_views: Whether it backpropagates through `learner.encode_actor_views`.
        has_unprefixed_weights: Whether its state dict keys omit `extensions.<name>.`, as in stored runs.
    """

    settings_class: ClassVar[type[ExtensionSettings]] = ExtensionSettings
    compiles_views: ClassVar[bool] = True
    uses_segmenter: ClassVar[bool] = False
    uses_aligner: ClassVar[bool] = False
    requires_rgb_input: ClassVar[bool] = False
    replaces_overlay: ClassVar[bool] = False
    differentiates_actor_views: ClassVar[bool] = False
    has_unprefixed_weights: ClassVar[bool] = False
    learner: "QLearner"

    def __init__(self, learner: "QLearner", spec: ExtensionSpec) -> None:
        super().__init__()
        # Module.__setattr__ would register the learner as a submodule of its own submodule.
        vars(self)["learner"] = learner
        self.spec = spec
        self.settings: Any = spec.settings
        self.phase_name = "aux" if spec.is_part_of_algorithm else spec.key.lower()

    def select_augmentation(self, augmentation: nn.Module | None) -> nn.Module | None:
        """Return the learner's strong augmentation. This is called before the learner is initialized."""
        return augmentation

    def setup(self) -> None:
        """Validate the learner's networks, and create those of the extension."""

    def select_loss_views(self, loss_views: LossViews) -> LossViews:
        return loss_views

    def sample_extras(self, replay: ReplayBuffer, indices: Tensor, update_index: int) -> dict[str, Tensor]:
        """Return additional uint8 observations for `Batch.extras`. `indices` are those of the batch's transitions."""
        return {}

    def transform_views(self, views: Views, batch: Batch) -> Views:
        """Return the views for the phases, without gradients. `batch` is the replay buffer's uint8 sample."""
        return views

    def compute_critic_penalty(self, views: Views) -> Tensor | None:
        """Return a scalar to add to the critic's loss."""
        return None

    def select_q_features(self, features: Tensor) -> Tensor:
        """Return the features on which the critic evaluates the actions that the actor computed from `features`."""
        return features

    def extend_phases(self, phases: list[Phase]) -> list[Phase]:
        return phases

    def get_metrics(self) -> dict[str, Tensor]:
        return {}

    def describe_loss_inputs(self, loss_inputs: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        """Return the learner's `describe_loss_inputs`, with this extension's changes."""
        return loss_inputs

    def build_preview_images(self, frames: Tensor) -> dict[str, Tensor]:
        return {}

    def get_adapter_factory(self) -> AdapterFactory | None:
        """Return the adapter factory of an extension that adapts during evaluation."""
        return None

    @classmethod
    def load_adapter_factory(
        cls, policy: Policy, weights: Mapping[str, Tensor], settings: Any, window: CropWindow
    ) -> AdapterFactory | None:
        """Rebuild `get_adapter_factory` from a stored agent's weights. This is called on built-in extensions only."""
        return None

    @classmethod
    def uses_simulator_masks(cls, settings: Any) -> bool:
        """Return whether the replay buffer must store the simulator's segmentation mask with each frame."""
        return False

    @classmethod
    def describe_env_conflict(cls, settings: Any, env: EnvSettings, section: str) -> str | None:
        """Return the error message for an environment that is not supported; `section` prefixes the config keys."""
        return None

    def require_encoder(self, is_supported: bool, requirement: str) -> None:
        """Raise a `UserError` with the encoder's name and `requirement`, unless `is_supported`."""
        encoder_name = self.learner.policy.encoder_spec.name
        require(is_supported, f"{self.spec.name} does not support encoder {encoder_name}: it needs {requirement}")


def validate_combination(specs: Sequence[ExtensionSpec]) -> None:
    """Reject two extensions that are incompatible."""
    for spec in specs:
        require(
            not hasattr(nn.ModuleDict, spec.key),
            f"extension {spec.name} has the name of an attribute of nn.ModuleDict; rename it",
        )
        for other in specs:
            require(
                not (spec.cls.uses_segmenter and other.cls.requires_rgb_input),
                f"{other.name} cannot be combined with {spec.name}: it needs an encoder that takes RGB frames, "
                f"and with {spec.name} the encoder takes foreground masks",
            )
            require(
                other is spec or not (spec.cls.replaces_overlay and other.cls.replaces_overlay),
                f"{other.name} cannot be combined with {spec.name}: each replaces the overlay in the strong view",
            )
