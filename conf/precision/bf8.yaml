defaults: [fp32, _self_]

format: bf8
loss_scale: 4096 # higher, and the first steps of a short run are skipped
