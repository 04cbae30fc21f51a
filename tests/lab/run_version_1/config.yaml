seed: 0
device: cpu
resume: null
train:
  epochs: 4
  max_steps: 6
  batch_size: 8
  accumulate: 1
  log_every: 1
  snapshot_minutes: 5
  snapshot_every: null
wandb:
  mode: disabled
  project: null
  entity: null
  name: null
data:
  name: text
  path: text.txt
  encoding: utf-8
  context: 8
  holdout: 0.1
optim:
  name: adamw
  lr: 0.03
  momentum: 0.9
  beta2: 0.99
  weight_decay: 0.1
  decay_vectors: false
  clip: 1.0
  schedule: cosine
model:
  _target_: tightfit.lab.models.gpt.GPT
  depth: 1
  width: 16
  heads: 2
  dropout: 0.2
ckpt:
  name: auto
  budget: 90%
  lossy: int8
precision:
  autocast: null
  format: fp8
  rounding: null
  weights: null
  activations: null
  activation_gradients: null
  weight_gradients: null
  products_only: null
  keep_fp32: []
  history: 2
  accumulator: null
  chunk: 64
  loss_scale: 16
  master_weights: true
  state_format: bf16
  update: stochastic
  diagnostics: false
parallel:
  name: none
