# Weights stored in few bits, as in QLoRA. The head, embeddings and norms stay as they are.
defaults: [fp32, _self_]

format: nf4 # or any other, such as int4_g128
roles: weights
products_only: true
six_operands: false
keep_fp32: [last]
