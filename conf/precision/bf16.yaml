defaults: [fp32, _self_]

autocast: bf16
