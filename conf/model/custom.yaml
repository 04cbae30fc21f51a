# Your own class or function. Give its arguments as +model.NAME=VALUE.
_target_: null
