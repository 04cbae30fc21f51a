# 5,000 training and 1,000 test images of Fashion-MNIST, shipped with the package.
name: fashion_sample
shift: 0 # a few epochs end before shifted images pay off
flip: true
