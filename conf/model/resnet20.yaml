_target_: tightfit.lab.models.resnet.ResNet
depth: 20
