site_name: surestep
site_description: A thin training engine on Accelerate and DeepSpeed
strict: true
use_directory_urls: false  # The built pages can then be opened from disk.
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site_hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, surestep]
extra_css: [site.css]
not_in_nav: |
  /examples/
  /LICENSE.md

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # The pages load nothing from other hosts.
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false}

nav:
  - Home: index.md
  - Start:
      - start/install.md
      - start/command_line.md
      - start/python.md
      - start/from_trainer.md
      - start/from_trl.md
      - start/from_lightning.md
  - Tasks:
      - tasks/index.md
      - tasks/causal_lm.md
      - tasks/preference.md
      - tasks/seq2seq.md
      - tasks/classification.md
      - tasks/token_classification.md
  - Guides:
      - Your data:
          - guides/data_files.md
          - guides/chats.md
          - guides/mixing.md
      - Training:
          - guides/lora.md
          - guides/optimization.md
          - guides/evaluation.md
          - guides/logging.md
          - guides/resume.md
          - guides/debugging.md
      - Using the model:
          - guides/predict.md
          - guides/export.md
      - Scaling up:
          - guides/memory.md
          - guides/distributed.md
          - guides/fsdp.md
          - guides/bitwise.md
          - guides/long_jobs.md
      - Your own code:
          - guides/own_model.md
          - guides/datasets.md
          - guides/losses.md
          - guides/callbacks.md
          - guides/custom_training.md
          - guides/recipes.md
  - Troubleshooting: troubleshooting.md
  - Reference:
      - reference/commands.md
      - reference/options.md
      - reference/api.md
      - reference/run_directory.md
      - reference/guarantees.md
      - reference/models.md
      - reference/hardware.md
      - reference/secrets.md
      - reference/glossary.md
  - Benchmarks: benchmarks.md
  - Development:
      - CONTRIBUTING.md
      - architecture.md
      - CHANGELOG.md
