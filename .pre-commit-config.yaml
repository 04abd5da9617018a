# The hooks run the tools in .venv, so their versions are those that pyproject.toml gives .ci/run.
# They are serial, since the first may have to set .venv up.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: env EXTRAS=dev scripts/run ruff check --fix
        language: system
        require_serial: true
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: env EXTRAS=dev scripts/run ruff format
        language: system
        require_serial: true
        types_or: [python, markdown]
      - id: clang-format
        name: clang-format
        entry: env EXTRAS=dev scripts/run clang-format -i
        language: system
        require_serial: true
        files: \.(h|cpp|cu|cuh)$
      - id: mypy
        name: mypy
        entry: env EXTRAS=dev scripts/run mypy
        language: system
        require_serial: true
        files: ^semkernel/.*\.py$
        pass_filenames: false
