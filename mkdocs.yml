# `make docs` builds the manual into build/site. The pages are plain Markdown, and need no extension of MkDocs.
site_name: returnn_tf
site_dir: build/site
use_directory_urls: false  # so that the site also works from the file system
theme: {name: readthedocs, navigation_depth: 2}
hooks: [tools/manual/site_hooks.py]
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

nav:
  - Overview: index.md
  - Guide:
      - guide/first-model.md
      - guide/recipes.md
      - guide/transcribing.md
      - guide/streaming.md
      - guide/python.md
      - guide/config.md
      - guide/config-code.md
      - guide/layers.md
      - guide/losses.md
      - guide/loops.md
      - guide/search.md
      - guide/ctc.md
      - guide/transducers.md
      - guide/fusion.md
      - guide/rf.md
      - guide/rf-modules.md
      - guide/from-pytorch.md
      - guide/datasets.md
      - guide/text-datasets.md
      - guide/audio.md
      - guide/corpora.md
      - guide/rasr-data.md
      - guide/combining-datasets.md
      - guide/pretrained.md
      - guide/weights.md
      - guide/check.md
      - guide/training.md
      - guide/pretraining.md
      - guide/gpu.md
      - guide/clusters.md
      - guide/sisyphus.md
      - guide/scoring.md
      - guide/tools.md
      - guide/export.md
      - guide/onnx.md
      - guide/rasr-onnx.md
      - guide/rasr.md
      - guide/troubleshooting.md
  - Reference:
      - reference/api.md
      - reference/config-keys.md
      - reference/layers.md
      - reference/rf.md
      - reference/datasets.md
      - reference/behavior-versions.md
      - reference/upstream.md
      - reference/limits.md
      - reference/performance.md
      - changelog.md
  - Internals:
      - internals/architecture.md
      - internals/rf.md
      - internals/search.md
      - internals/exports.md
      - internals/streaming.md
      - internals/native-ops.md
      - internals/training-kernels.md
      - internals/packed-matrices.md
      - internals/gpu.md
      - internals/extending.md
      - contributing.md
