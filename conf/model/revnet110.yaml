_target_: tightfit.lab.models.revnet.RevNet
units: 9 # in each stage
channels: [32, 32, 64, 128] # of the stem, then of each stage
bottleneck: false
exact: true # false gives the float couplings of the papers
