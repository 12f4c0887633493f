"""The shipped runtimes, as an overlay installs them."""

import copy
import functools

import yaml

from tests.support.commands import ROOT, TOOLS, run


def overlaid(overlay, name):
    return copy.deepcopy(_runtimes(overlay)[name])


@functools.cache
def _runtimes(overlay):
    directory = ROOT / "manifests/overlays" / overlay
    text = run(TOOLS / "kubectl", "kustomize", directory, check=True).stdout
    return {
        item["metadata"]["name"]: item
        for item in yaml.load_all(text, yaml.CSafeLoader)
        if item["kind"] == "ClusterTrainingRuntime"
    }
