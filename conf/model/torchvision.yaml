# Any of torchvision's classifiers, with random weights.
_target_: tightfit.lab.models.zoo.from_torchvision
name: resnet18
size: null # scales the images to so many pixels a side; VGG needs 32 or more
