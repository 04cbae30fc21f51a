seed: 0
device: cpu
deterministic: null
resume: null
evaluate: null
init: null
allow: null
callbacks: {}
train:
  epochs: 4
  max_steps: 6
  batch_size: 8
  accumulate: 1
  log_every: 1
  snapshot_minutes: 5
  snapshot_every: null
  snapshot_best: false
  validate_every: null
  diagnose_every: null
  metric: null
  maximize: null
lora:
  rank: null
  alpha: null
  dropout: null
  layers: null
  also_train: null
  rounded: null
wandb:
  mode: disabled
  project: null
  entity: null
  name: null
  group: null
  tags: []
data:
  name: custom
  _target_: release.second_programs.points
  workers: 0
  classes: null
  epoch_size: null
  checked_samples: null
optim:
  name: custom
  _target_: release.second_programs.Factored
  lr: 0.1
  weight_decay: null
  decay_vectors: true
  clip: null
  schedule: constant
model:
  _target_: release.second_programs.Net
ckpt:
  name: none
precision:
  autocast: null
  format: null
  exponent_bits: null
  mantissa_bits: null
  rounding: null
  overflow: null
  roles: null
  weights: null
  activations: null
  activation_gradients: null
  weight_gradients: null
  products_only: null
  six_operands: null
  attention: null
  residuals: null
  hadamard: null
  keep_fp32: []
  history: 0
  accumulator: null
  chunk: 64
  loss_scale: null
  formats: null
  layers: null
  switch_after: null
  switch_to: null
  master_weights: true
  state_format: null
  update: null
  diagnostics: false
parallel:
  name: fsdp
  timeout: 600
