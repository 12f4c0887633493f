#!/usr/bin/env bash
# Runs the Trainium engine's tests on torch_xla's CPU device. Arguments go to pytest.
# With NXD_FOLDER, a directory that holds neuronx_distributed 0.15, they also run on several ranks.
set -euo pipefail
cd "$(dirname "$0")/../.."

prefix=$PWD/.vendors/trainium
conda=(python=3.11 pytorch-cpu=2.8.0 numpy=1.26.4 pip)
pins=(images/locks/trainium.txt hack/vendors/trainium-packages.txt)

wanted=$(echo "${conda[*]}"; cat "${pins[@]}")
if [[ $wanted != "$(cat "$prefix/pins" 2>/dev/null)" ]]; then
  if [[ $(uname -sm) != "Linux x86_64" ]] || ! command -v micromamba >/dev/null; then
    echo "The Trainium tests need Linux on x86-64 for torch_xla, and micromamba for PyTorch." >&2
    exit 1
  fi
  rm -rf "$prefix"
  micromamba create --quiet --yes --prefix "$prefix" --override-channels -c conda-forge "${conda[@]}"
  "$prefix/bin/python" -m pip install --quiet --no-deps "${pins[@]/#/--requirement=}"
  echo "$wanted" >"$prefix/pins"
fi

export PYTHONPATH=$PWD:$PWD/sdk:$PWD/images
exec "$prefix/bin/python" -m pytest --confcutdir tests/vendors/trainium -m vendors \
  tests/vendors/trainium "$@"
