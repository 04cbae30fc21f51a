defaults: [fp32, _self_]

format: nvfp4
