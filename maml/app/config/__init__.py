"""From a command line and YAML files to a checked config.

Read `composing`, then `validate`, which fills the dataclasses of `schema`. `overrides` changes a stored
config, and `arguments` reads the options of the other commands.
"""
