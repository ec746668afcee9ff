"""Sphinx's settings. Its source is the whole checkout, so that links work in both."""

project = "recurrent-jax"
root_doc = "docs/index"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "docs/*.md",
    "notebooks/*.ipynb",
]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
myst_heading_anchors = 3
nb_execution_mode = "off"
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
napoleon_use_ivar = True
autodoc_default_options = {"members": True}
napoleon_custom_sections = [("Weights", "params_style"), ("Cache", "params_style")]
