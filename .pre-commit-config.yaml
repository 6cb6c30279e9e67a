# The hooks use the tools in .venv, so they agree with `make lint` and need no download.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        files: \.(py|config)$
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        files: \.(py|config)$
      - id: lint
        name: make lint
        entry: make lint
        language: system
        pass_filenames: false
        stages: [pre-push]
