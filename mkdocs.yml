site_name: jaxscm
site_description: Learning curves of two-layer networks under on-line SGD, for any activation, in JAX
use_directory_urls: false  # So that the built pages open straight from the disk.
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: /hooks.py
hooks: [docs/hooks.py]
watch: [jaxscm]
extra_css: [style.css]

theme:
  name: material
  font: false
  icon:
    logo: material/chart-bell-curve-cumulative
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - admonition
  - attr_list
  - def_list
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 1
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

# docs/hooks.py adds a page for each public name under "API".
nav:
  - Guide:
      - Start here:
          - Overview: index.md
          - getting-started.md
          - conventions.md
          - activations.md
          - wider.md
          - losses.md
          - optimizers.md
      - Use it:
          - sweeps.md
          - gradients.md
          - design.md
          - analysis.md
          - equilibrium.md
          - simulation.md
          - scatter.md
          - files.md
      - Extend it:
          - extending.md
          - architecture.md
      - Trust it:
          - accuracy.md
          - performance.md
          - glossary.md
          - references.md
