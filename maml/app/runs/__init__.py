"""One run: starting it, resuming it, and opening it later.

Read `start` first. `launch` and `resume` lead there from the command line, `continuation` says what a
resumed run may change, and `stored` opens a run for the other commands.
"""
