# robust's composite images as the strong view, without its segmenter.
class_path: lit_srm.algorithms.extensions.composite.Composite
default_augmentation:
  algo_aug: overlay
  model: {recipe: svea}
  augment:
    overlay: {pictures: generated}
