# @package _global_
defaults:
  - override /optim: adamw_cosine

model:
  _target_: tightfit.lab.models.vit.ViT
  depth: 6
  width: 128
  heads: 4
  patch: 7 # pixels a side
  dropout: 0.0
