"""Recurrent layers. Read `calls`, then `time_loop`."""
