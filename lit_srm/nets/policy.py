"""The networks that map observations to actions."""

import numpy as np
import torch
from torch import Tensor, nn

from lit_srm.batch import Spaces
from lit_srm.errors import UserError
from lit_srm.nets.aligner import Aligner
from lit_srm.nets.encoders.base import Encoder, ObservationSpec
from lit_srm.nets.encoders.spec import DEFAULT_ENCODER_SPEC, EncoderSpec
from lit_srm.nets.heads import ACTORS
from lit_srm.nets.segmenter import Segmenter
from lit_srm.nets.settings import NetSettings
from lit_srm.resampling import CropWindow

DEFAULT_ACTOR = "gaussian"


def normalize_pixels(observations: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert uint8 pixels to floats in [0, 1]."""
    return observations.to(dtype, copy=True).div_(255)


class Policy(nn.Module):
    """Maps uint8 frame stacks to actions in [-1, 1]. With a margin, it encodes the center crop.

    Args:
        actor: A key of `ACTORS`.
    """

    def __init__(
        self,
        spaces: Spaces,
        net_settings: NetSettings,
        margin: int = 0,
        encoder: EncoderSpec = DEFAULT_ENCODER_SPEC,
        actor: str = DEFAULT_ACTOR,
    ) -> None:
        super().__init__()
        self.spaces, self.net_settings, self.window = spaces, net_settings, CropWindow(margin=margin)
        self.encoder_spec, self.actor_name = encoder, actor
        self.input_size = spaces.size - 2 * margin
        self.segmenter = Segmenter(self.input_size, net_settings.segmenter) if net_settings.segmenter else nn.Identity()
        self.encoder = self.build_encoder()
        self.actor = ACTORS[actor](self.encoder.output_dim, spaces.actions, net_settings)
        self.aligner = Aligner(self.input_size, net_settings.aligner) if net_settings.aligner else nn.Identity()

    def build_encoder(self) -> Encoder:
        """Construct an encoder from `encoder_spec`, with new initial weights."""
        channels_per_frame = 1 if self.net_settings.segmenter else 3
        observation_spec = ObservationSpec(
            self.spaces.channels // 3, channels_per_frame, self.input_size, self.input_size
        )
        return self.encoder_spec.build(observation_spec, self.net_settings)

    def encode_observations(self, observations: Tensor, align: bool = True) -> Tensor:
        """Return the actor's input. Frames from the training camera need no `align`."""
        return self.encoder(self.segmenter(self.aligner(observations) if align else observations))

    def forward(self, stacks: Tensor, explore: bool = False) -> Tensor:
        features = self.encode_observations(
            normalize_pixels(self.window.crop_center(stacks), next(self.parameters()).dtype), align=not explore
        )
        return self.actor.sample_exploration_action(features) if explore else self.actor.compute_mode(features)

    def act(self, stacks: np.ndarray, explore: bool = False) -> np.ndarray:
        """Return actions for a NumPy batch of uint8 frame stacks."""
        shape = (self.spaces.channels, self.spaces.size, self.spaces.size)
        if stacks.dtype != np.uint8 or stacks.shape[1:] != shape:
            raise UserError(
                f"this policy takes uint8 stacks of shape {('batch', *shape)}, not {stacks.dtype} {stacks.shape}"
            )
        return self.compute_actions(torch.tensor(stacks, device=next(self.parameters()).device), explore).cpu().numpy()

    @torch.inference_mode()
    def compute_actions(self, observations: Tensor, explore: bool) -> Tensor:
        """Compute actions in full precision and in evaluation mode, and restore each module's mode."""
        # eval() and train() go through Module.__setattr__, and would take as long as a small policy does.
        training_states = [vars(module) for module in self.modules() if module.training]
        for state in training_states:
            state["training"] = False
        try:
            with torch.autocast(observations.device.type, enabled=False):
                return self(observations, explore)
        finally:
            for state in training_states:
                state["training"] = True
