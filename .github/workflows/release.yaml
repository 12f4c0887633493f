name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
env:
  TORCH_CPU_INDEX: ${{ vars.TORCH_CPU_INDEX }}
  # docs/development.md#releases lists the variables and secrets.
  HOST: ${{ vars.REGISTRY_HOST }}
  TARGET: ${{ vars.REGISTRY_HOST }}/${{ github.repository_owner }}
  REGISTRY_USER: ${{ secrets.REGISTRY_USER || github.actor }}
jobs:
  test:
    uses: ./.github/workflows/test.yaml
  images:
    needs: test
    runs-on: ${{ vars.BUILD_RUNNER || 'ubuntu-24.04' }}
    permissions:
      contents: read
      packages: write
      id-token: write
    strategy:
      matrix:
        image:
          - operator
          - initializer
          - trainer
          - trainer-cpu
          - trainer-efa
          - torchtune
          - torchtune-cpu
          - torchtune-efa
          - jax
          - xgboost
          - deepspeed
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: sigstore/cosign-installer@v4.0.0
      - uses: anchore/sbom-action/download-syft@v0
      - name: Log in
        run: docker login "${HOST:?set the variable REGISTRY_HOST}" --username "$REGISTRY_USER" --password-stdin <<<"$PASSWORD"
        env:
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
      - run: make check-tag "release-image-$IMAGE" "REGISTRY=${TARGET,,}" "TAG=$GITHUB_REF_NAME"
        env:
          IMAGE: ${{ matrix.image }}
  packages:
    needs: images
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
      id-token: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - uses: sigstore/cosign-installer@v4.0.0
      - uses: anchore/sbom-action/download-syft@v0
      - name: Log in
        run: docker login "${HOST:?set the variable REGISTRY_HOST}" --username "$REGISTRY_USER" --password-stdin <<<"$PASSWORD"
        env:
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
      - run: make check-tag release-packages "REGISTRY=${TARGET,,}" "TAG=$GITHUB_REF_NAME"
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See CHANGELOG.md." build/release/*
        env:
          GH_TOKEN: ${{ github.token }}
