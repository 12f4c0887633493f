name: Test
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    # The test cluster's nodes need root and cgroup v1. Name such a runner in the variable
    # TEST_RUNNER, and no test may skip. On GitHub's own, the tests that need nodes skip.
    runs-on: ${{ vars.TEST_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make test
        env:
          CI: ${{ vars.TEST_RUNNER && 'true' || '' }}
          TORCH_CPU_INDEX: ${{ vars.TORCH_CPU_INDEX }}
