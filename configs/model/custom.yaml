# Give the arguments of the class as +model.NAME=VALUE.
name: custom
_target_: ???
state_dict: null
