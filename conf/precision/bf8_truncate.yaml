defaults: [bf8, _self_]

rounding: truncate
