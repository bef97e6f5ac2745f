site_name: rowax
site_description: A training step should cost what it touches.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [.ci/doctest_blocks.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            filters: ["!^_", "!^tree_"]
nav:
  - Start: index.md
  - Guides:
      - existing-models.md
      - embeddings.md
      - optimizers.md
      - sequences.md
      - attention.md
      - recurrence.md
      - sampled-losses.md
      - retrieval.md
      - recommenders.md
      - conditionals.md
      - sharding.md
      - accelerators.md
      - data.md
      - tokens.md
      - command-line.md
      - word2vec.md
      - checkpoints.md
      - programs.md
      - paddle-files.md
      - testing.md
  - Reference:
      - api.md
      - coming-from.md
      - limits.md
      - benchmarks.md
      - architecture.md
