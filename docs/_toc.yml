root: README
subtrees:
  - caption: Start
    entries:
      - file: docs/tutorial
      - file: docs/learning-rates
      - file: docs/optimizers
      - file: docs/example
  - caption: Guides
    entries:
      - file: docs/selecting-parameters
      - file: docs/depth
      - file: docs/large-models
      - file: docs/checkpoints
      - file: docs/debugging
      - file: docs/trainers
      - file: docs/keras
      - file: docs/recipes
  - caption: Notebooks
    entries:
      - glob: notebooks/*
  - caption: Reference
    entries:
      - file: docs/api
      - file: docs/benchmarks
      - file: CHANGELOG
      - file: docs/contributing
        entries:
          - file: benchmarks/README
