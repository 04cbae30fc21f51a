# The default for Transformers: nanoGPT's recipe.
defaults: [adamw, _self_]

lr: 1.0e-3
beta2: 0.99
weight_decay: 0.1
decay_vectors: false
clip: 1.0
schedule: cosine
