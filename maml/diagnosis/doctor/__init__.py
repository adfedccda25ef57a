"""`maml doctor`. It needs only PyTorch.

Read `examination` first. It gives each of the `reported_failures` a trial in a `worker` process.
"""
