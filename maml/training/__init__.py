"""The one training loop, which knows nothing of configs or of what it trains.

Read `job`, the protocol, and then `loop`. `jobs` implements the protocol, `storage` writes the run's
folder, and `distributed` shares a step among processes.
"""
