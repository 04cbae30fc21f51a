name: sgd
lr: 0.1 # the schedule's highest
momentum: 0.9
weight_decay: 5.0e-4
decay_vectors: true # false spares biases and norms
clip: null # the largest norm of all gradients together
schedule: one_cycle # or cosine, step, constant
