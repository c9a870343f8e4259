site_name: modelkit
theme:
  name: readthedocs
hooks:
  - docs/hooks.py
exclude_docs: |
  /hooks.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
nav:
  - index.md
  - lookup.md
  - Guides:
      - guides/training-loop.md
      - guides/trainers.md
      - guides/segmentation.md
      - guides/fine-tuning.md
      - guides/diffusion.md
      - guides/lora.md
  - Core:
      - outputs.md
      - dtype-and-device.md
      - tensors.md
      - iterators.md
      - checkpoints.md
  - Precision:
      - mixed-precision.md
      - fused.md
      - cast.md
      - audit.md
      - nonfinite.md
  - Adapters:
      - diffusers.md
      - monai.md
      - monai-checkpoints.md
      - monai-outputs.md
  - reference.md
  - benchmarks.md
  - contributing.md
  - changelog.md
