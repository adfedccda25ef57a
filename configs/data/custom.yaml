# Give the arguments of the class or function as +data.NAME=VALUE. It gets the last four keys if it names them.
name: custom
_target_: ???
root: null
ways: 5
shots: 5
queries: 5
