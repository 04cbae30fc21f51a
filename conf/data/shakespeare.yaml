# 1.1 million characters of Shakespeare, as collected in karpathy/char-rnn.
defaults: [text, _self_]

name: shakespeare
path: null # a copy of your own, in place of the download
root: ~/.cache/tightfit
download: true
