# An aligner in front of the policy, which inverts a camera's roll and shift.
class_path: lit_srm.algorithms.extensions.align.Align
model:
  net: {aligner: 16}
