autocast: null # bf16 computes in real bfloat16
format: null # emulates a format such as e4m2, or a recipe such as fp8
exponent_bits: null # with mantissa_bits, an IEEE-style format whose widths can be swept
mantissa_bits: null
rounding: null # for every role; by default the recipe's own
overflow: null # for every role; by default only unscaled gradients become infinite
roles: null # rounds only these of the format's roles, such as weights or weights+activations

# For one role, in place of the recipe's: a format, a rounding, or both as in e5m2_stochastic.
weights: null
activations: null
activation_gradients: null
weight_gradients: null

products_only: null # true rounds only what products with a weight read
six_operands: null # false has the backward reuse the forward's roundings; true has it round anew
attention: null # true also rounds attention's two inner products
residuals: null # true also rounds residual sums
hadamard: null # the size of a transform before the weight's gradient; 0 for none
keep_fp32: [] # globs on module names, first, last
history: 0 # steps of delayed scaling; 0 scales by the current tensor
accumulator: null # a format in which Linear adds up
chunk: 64 # terms that it adds up first; null for none
loss_scale: null # the first value of a dynamic loss scale

formats: null # your own, such as {ternary: [-1, 0, 1], mine: my_module.my_rounding}
layers: null # other recipes for some layers, such as {last: bf16, blocks.0: {rounding: up}}
switch_after: null # the last step in this recipe
switch_to: null # the recipe from then on, such as bf16

master_weights: true # false holds the weights themselves in their format
state_format: null # packs the optimiser's state
update: null # how held weights are rounded, or kahan; by default as the layers round them

diagnostics: false # overflow, underflow and error for each layer, at the end of each epoch
