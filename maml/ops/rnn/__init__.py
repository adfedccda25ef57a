"""Recurrent layers. Read `calls`, then `layer`, `vendor` and `time_loop`."""
