name: adamw
lr: 3.0e-3 # the schedule's highest
momentum: 0.9 # the first of Adam's betas
beta2: 0.999
weight_decay: 0.05
decay_vectors: true # false spares biases and norms
clip: null # the largest norm of all gradients together
schedule: one_cycle # or cosine, step, constant
