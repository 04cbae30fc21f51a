name: cifar10
root: ~/.cache/tightfit
download: true
shift: 4 # pixels, at most, in each direction
flip: true
