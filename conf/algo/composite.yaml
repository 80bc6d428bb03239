# An ablation of robust: SVEA on its composite images, without a segmenter.
extends: sac
includes: composite
model: {weak: shift}
