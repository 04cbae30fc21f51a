# Set format and rounding, or a format for each role.
defaults: [bf8, _self_]

format: null
