"""Several processes on one run. Read `processes`, then `combining`."""
