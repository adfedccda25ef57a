"""Labelling new images with a finished meta-learning run.

Read `trained_run` first. `files` reads its images, and `scores` fits any number of labels to its head.
"""
