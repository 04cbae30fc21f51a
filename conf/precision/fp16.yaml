defaults: [bf8, _self_]

format: fp16
