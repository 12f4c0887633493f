"""The Helm chart."""

import json

import yaml

from tests.support.commands import ROOT, TOOLS, run

CHART, PLACE = ROOT / "manifests/chart", "kubeflow-system"


def helm(*arguments, values=None, check=True, **options):
    given = ["--values", "-"] if values else []
    return run(TOOLS / "helm", *arguments, *given, input=json.dumps(values), check=check, **options)


def by_name(text):
    items = filter(None, yaml.load_all(text, yaml.CSafeLoader))
    return {(o["kind"], o["metadata"].get("namespace"), o["metadata"]["name"]): o for o in items}


def templated(namespace=PLACE, **values):
    return by_name(helm("template", "shunter", CHART, "-n", namespace, values=values).stdout)


def install(cluster, *flags, check=True, **values):
    command = [
        "upgrade",
        "--install",
        "shunter",
        CHART,
        "-n",
        PLACE,
        "--create-namespace",
        "--wait",
    ]
    return helm(
        *command, *flags, values=values, check=check, env={"KUBECONFIG": cluster.kubeconfig}
    )
