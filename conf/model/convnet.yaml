_target_: tightfit.lab.models.convnet.ConvNet
