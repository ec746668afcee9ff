# After `pre-commit install`, each commit runs the ruff and mypy that pyproject.toml pins.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: make lint
        language: system
        types_or: [python, jupyter, toml]
        pass_filenames: false
