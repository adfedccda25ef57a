"""Labelling new images with a finished meta-learning run or a pretrained backbone, and exporting that.

Read `trained_run` first. `files` reads its images, and `scores` fits any number of labels to its head.
`untrained` is the way without a run.
"""
