"""A user's own data.

Read `labelled_images` first. `layouts` finds the labels, in folder names or through `label_tables`, and
`image_pickles` reads pickled sets.
"""
