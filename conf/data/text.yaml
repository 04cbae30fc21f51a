# A text file, or with `field` the texts in a file of records.
name: text
path: null # by default the help topics that come with Python
encoding: utf-8 # or another of Python's names, such as cp1252 or utf-16
context: 64 # characters in a window
holdout: 0.1 # the share at the end that is for validation
field: null # in a JSONL, CSV or Parquet file or a folder of them: the one that has the text
delimiter: null # of a CSV file; by default a comma, or for .tsv a tab
subset: null # of a data set that has several
train: null # the training split; by default train
validation: null # a split, or beside a file a second file; by default validation, test or the holdout
