# The hooks use the versions in .venv, so they agree with `make test`. Run `make install` first.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: generate
        name: make generate
        entry: make generate
        language: system
        files: ^(sdk/shunter/api|runtimes|hack/(crds|components|generate)\.py)
        pass_filenames: false
