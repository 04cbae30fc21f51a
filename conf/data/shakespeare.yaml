# 1.1 million characters of Shakespeare, as collected in karpathy/char-rnn.
name: shakespeare
path: null # a copy of your own, in place of the download
root: ~/.cache/tightfit
download: true
encoding: utf-8 # UTF-16 with a byte order mark is read too
context: 64 # characters in a window
holdout: 0.1 # the share at the end that is for validation
