site_name: semkernel
site_description: Semantic Softmax as a fused kernel, for language models used as classifiers
strict: true
validation:
  anchors: warn
  unrecognized_links: warn
hooks: [scripts/mkdocs_hook.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, semkernel]
not_in_nav: /benchmarks/

nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - Guides:
      - docs/how-it-works.md
      - docs/operator.md
      - Inside generate: docs/generate.md
      - docs/classifier.md
      - docs/judge.md
      - docs/fitting.md
      - docs/training.md
      - docs/deploying.md
  - Reference:
      - docs/install.md
      - docs/command-line.md
      - docs/models.md
      - docs/speed.md
      - docs/quality.md
      - "API: the kernel and generate": docs/api/kernel.md
      - docs/api/classifier.md
      - docs/api/calibration.md
  - Project:
      - CONTRIBUTING.md
      - CHANGELOG.md

theme:
  name: material
  font: false # or each reader's browser would call a font service
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # tests/project/test_docstrings.py checks the arguments, also where several share a line.
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
              returns_multiple_items: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$", "!^(extra_repr|[gs]et_extra_state)$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
