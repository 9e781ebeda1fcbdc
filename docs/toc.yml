root: docs/index
subtrees:
  - caption: Tutorial
    entries:
      - file: README
        title: Overview
      - file: docs/tutorial
      - glob: notebooks/*
  - caption: How-to guides
    entries:
      - file: docs/choosing
      - file: docs/why
      - file: docs/data
      - file: docs/studies
      - file: docs/explorer
      - file: docs/finding-heads
      - file: docs/circuits
      - file: docs/experts
      - file: docs/export
      - file: docs/steering
      - file: docs/decoding
      - file: docs/captions
      - file: docs/comparing-models
      - file: docs/video
      - file: docs/localising
      - file: docs/gradients
      - file: docs/flow
      - file: docs/dense
      - file: docs/representations
      - file: docs/recipes
        entries:
          - glob: docs/recipes/*
      - file: docs/stores
      - file: docs/hardware
      - file: docs/remote
      - file: docs/transformer-lens
      - file: docs/extending
  - caption: Explanation
    entries:
      - file: docs/concepts
      - file: docs/coming-from
      - file: docs/calibration
      - file: docs/performance
      - file: docs/replications
      - file: docs/engine
  - caption: Reference
    entries:
      - file: docs/graphs
      - file: docs/sites-and-tokens
      - file: docs/ops
      - file: docs/probes
      - file: docs/models
      - file: docs/formats
      - file: docs/glossary
      - file: docs/api/core
      - file: docs/api/ops
      - file: docs/api/tokens
      - file: docs/api/studies
      - file: docs/api/toolkit
      - file: docs/api/others
      - file: CHANGELOG
      - file: CONTRIBUTING
