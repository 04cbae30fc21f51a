name: adamw
lr: 3.0e-3 # the schedule's highest
momentum: 0.9 # the first of Adam's betas
weight_decay: 0.05
schedule: one_cycle # or step, constant
