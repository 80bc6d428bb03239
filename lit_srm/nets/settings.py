"""The network architecture's settings."""

from dataclasses import dataclass
from typing import Literal

from lit_srm.errors import require, require_at_least


@dataclass(frozen=True)
class NetSettings:
    """The networks; the defaults are the SRM paper's.

    Args:
        layers: unpadded 3×3 convolutions in the encoder.
        strided_layers: the number of initial convolutions with stride 2.
        filters: channels of each convolution.
        frame_layers: the number of initial convolutions that process each frame separately, with shared weights.
        frame_filters: channels of those convolutions, for each frame.
        masker: filters of a network that masks each frame first; 0 is none.
        segmenter: filters of a network that maps each frame to a foreground mask for the encoder; 0 is none.
        aligner: filters of a network that inverts the camera's roll and shift, except in exploration; 0 is none.
        conv_init: `delta` is zero except for an orthogonal center tap; `orthogonal` fills the whole kernel.
        standardise_pixels: subtract a fixed mean color from the pixels, and divide by a fixed standard deviation.
        center_pixels: subtract 0.5 from the pixels instead, as DrQ-v2 does.
        motion_filters: filters that are initialized as frame differences, in the first convolution across frames.
        final_relu: a ReLU after the last convolution too.
        projection: the width of the actor's and the critic's projection of the encoder's output.
        projection_tanh: a tanh after the projections' LayerNorm.
        hidden: the width of the two hidden layers in the actor and in each critic head.
        hidden_norm: a LayerNorm in each hidden layer.
        action_bins: the evenly spaced values that DecQN chooses from in each action dimension.
        feature_shift: in updates, translate the first layer's output by up to this many of its pixels.
        blur_pool: replace each stride by an anti-aliased downsampling.
        feature_dropout: in updates, the dropout probability of the last feature map.
        feature_blur: σ of a 5×5 Gaussian blur on the last feature map; 0 is none.
    """

    layers: int = 11
    strided_layers: int = 1
    filters: int = 32
    frame_layers: int = 0
    frame_filters: int = 16
    masker: int = 0
    segmenter: int = 0
    aligner: int = 0
    conv_init: Literal["delta", "orthogonal"] = "delta"
    standardise_pixels: bool = False
    center_pixels: bool = False
    motion_filters: int = 0
    final_relu: bool = False
    projection: int = 100
    projection_tanh: bool = True
    hidden: int = 1024
    hidden_norm: bool = False
    feature_shift: float = 0.0
    blur_pool: bool = False
    feature_dropout: float = 0.0
    feature_blur: float = 0.0
    action_bins: int = 3

    def __post_init__(self) -> None:
        require_at_least(
            1, "model.net", self, "layers", "strided_layers", "filters", "frame_filters", "projection", "hidden"
        )
        require_at_least(0, "model.net", self, "motion_filters", "feature_shift", "feature_dropout", "feature_blur")
        require_at_least(0, "model.net", self, "frame_layers", "masker", "segmenter", "aligner")
        require_at_least(2, "model.net", self, "action_bins")
        require(
            not (self.masker and self.segmenter),
            f"set model.net.masker or model.net.segmenter, not both; got {self.masker} and {self.segmenter}",
        )
        require(
            not (self.standardise_pixels and self.center_pixels),
            "model.net.center_pixels needs model.net.standardise_pixels=false",
        )
        require(
            self.frame_layers < self.layers,
            f"model.net.frame_layers={self.frame_layers} must be below model.net.layers={self.layers}",
        )
        require(self.feature_dropout < 1, f"model.net.feature_dropout must be below 1, not {self.feature_dropout}")
        require(
            self.strided_layers <= self.layers,
            f"model.net.strided_layers={self.strided_layers} must not exceed model.net.layers={self.layers}",
        )
