# `make hooks` installs these. They use the tools in .venv, so their versions are those of constraints.txt and of CI.
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff check, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - id: layers
        name: import-linter
        entry: .venv/bin/lint-imports --no-cache
        language: system
        files: ^(autotune|kernels)/
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(autotune|kernels)/
        pass_filenames: false
