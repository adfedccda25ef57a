"""The one training loop, which knows nothing of configs or of what it trains.

Read `job`, the base class, and then `loop`. `jobs` holds the subclasses, `storage` writes the run's
folder, and `distributed` shares a step among processes.
"""
