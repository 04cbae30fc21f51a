# The texts of a data set: `path` is its name on Hugging Face's hub, or a folder. It needs datasets.
defaults: [text, _self_]

name: huggingface
