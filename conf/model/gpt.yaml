# @package _global_
defaults:
  - override /data: text
  - override /optim: adamw_cosine

model:
  _target_: tightfit.lab.models.gpt.GPT
  depth: 4
  width: 128
  heads: 4
  dropout: 0.0
