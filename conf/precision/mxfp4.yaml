defaults: [fp32, _self_]

format: mxfp4
