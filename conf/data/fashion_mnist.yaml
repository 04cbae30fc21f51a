name: fashion_mnist
root: ~/.cache/tightfit
download: true
shift: 2 # pixels, at most, in each direction
flip: true
