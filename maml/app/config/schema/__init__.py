"""The type and range of every config key, and what each section builds. The values are in ``configs/``.

A section with variants is told apart by its ``name``. Only the variants for users' own classes hold an
import path, and a stored config may hold one only if the user trusts it.
"""
