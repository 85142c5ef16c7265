"""Sphinx's settings. Build the site with `sphinx-build docs site`."""

import sys
from pathlib import Path

import jaxscm

sys.path.insert(0, str(Path(__file__).parent))

project = "jaxscm"
release = jaxscm.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton", "pages"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
myst_heading_slug_func = "pages.slug"
nb_execution_mode = "off"  # The tests run the notebooks.
smartquotes_action = "D"  # Only dashes. Curled quotes would spoil a name that is copied.

default_role = "literal"  # Docstrings mark code as Markdown does.
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = False  # It would repeat a description that several arguments share.

html_theme = "furo"
html_title = project
html_math_renderer = "mathml"
html_static_path = ["style.css"]
html_css_files = ["style.css"]
html_copy_source = False
html_show_copyright = False
html_show_search_summary = False  # A browser may not fetch the pages for it from the disk.
