# A text file, as characters.
name: text
path: null # by default the help topics that come with Python
encoding: utf-8 # UTF-16 with a byte order mark is read too
context: 64 # characters in a window
holdout: 0.1 # the share at the end that is for validation
