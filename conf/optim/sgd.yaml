name: sgd
lr: 0.1 # the schedule's highest
momentum: 0.9
weight_decay: 5.0e-4
schedule: one_cycle # or step, constant
