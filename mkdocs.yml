site_name: mirrored
site_dir: build/site
strict: true
use_directory_urls: false  # so that the built pages also open as plain files

theme:
  name: material
  font: false
  features: [content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Home: index.md
  - Tutorials:
      - Getting started: getting-started.md
      - Keras on mirrored: keras-backend.md
      - Writing your own layer: custom-layers.md
      - Writing your own loop: custom-loops.md
      - Examples: examples.md
  - How-to guides:
      - Several GPUs: gpus.md
      - Scaling: scaling.md
      - Large models: large-models.md
      - Clusters: clusters.md
      - One model per GPU: experiments.md
      - Mixed precision: mixed-precision.md
      - Data: data.md
      - Text and string columns: text.md
      - Saving and resuming: saving.md
      - Exporting to ONNX: export.md
      - Fine-tuning: fine-tuning.md
      - Porting from tf.distribute and DDP: porting.md
      - Sweeps with Optuna: optuna.md
      - scikit-learn: scikit-learn.md
      - Tracking experiments: tracking.md
      - Debugging: debugging.md
      - Troubleshooting: troubleshooting.md
  - Reference:
      - Coming from Keras: keras.md
      - Devices: devices.md
      - Performance: performance.md
      - Architecture: architecture.md
      - Contributing: contributing.md

exclude_docs: |
  hooks/
  requirements.txt
not_in_nav: |
  repository/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - docs/hooks/repository.py
  - docs/hooks/reference.py

markdown_extensions:
  - attr_list
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
