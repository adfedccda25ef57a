"""The commands, and all that leads from a config to a run. No other package imports Hydra.

Start at `cli`, then `commands.train`. `config` composes and checks a config, `runs` starts or reopens one
run, `sweep` runs many, and `prediction` uses a finished one.
"""
