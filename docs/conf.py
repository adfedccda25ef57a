"""Sphinx's settings. `make docs` builds the site."""

project = html_title = "maml-trainer"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False

# Headings get the anchors that GitHub gives them, so one link works in both places.
myst_heading_anchors = 4

# As in Markdown, `name` in a docstring is code.
default_role = "literal"
autodoc_default_options = {"members": True, "member-order": "bysource"}
# Most annotations name private aliases. The docstrings say what each argument takes.
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
napoleon_use_param = False
toc_object_entries_show_parents = "hide"
