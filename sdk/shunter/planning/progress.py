"""What a job's pods get so that they can report: Kubeflow's variables, token and CA.

It is added to a planned Job last, since only whoever creates that knows the endpoint's address.
"""

from copy import deepcopy
from urllib.parse import urlsplit

from shunter.api import names
from shunter.api.base import Manifest
from shunter.planning.draft import set_defaults, set_env
from shunter.protocol import progress
from shunter.protocol.termination import REPORT_VARIABLE

DEFAULT_ADDRESS = "https://shunter-operator.kubeflow-system.svc:10443"
NO_PROXY = ("no_proxy", "NO_PROXY")
_VOLUME, _FOLDER = "kubeflow-trainer-token", "/var/run/secrets/kubeflow/trainer"
_PROXIES = ("https_proxy", "all_proxy", "no_proxy")
_USERS_OF_THE_CACHE = {names.INITIALIZER_MODULE, names.PREPARE_MODULE}


def is_trainer(job: Manifest) -> bool:
    labels = job["spec"]["template"]["metadata"]["labels"] | job["metadata"]["labels"]
    return bool(labels.get(names.ANCESTOR_LABEL) == names.Role.TRAINER)


def with_reporting(job: Manifest, address: str | None) -> Manifest:
    if is_trainer(job):
        return _with_endpoint(deepcopy(job), address) if address else job
    for index, container in enumerate(_pod(job)["containers"]):
        if _USERS_OF_THE_CACHE.intersection(container.get("command", [])):
            path, job = container.get("terminationMessagePath"), deepcopy(job)
            report = {REPORT_VARIABLE: path or "/dev/termination-log"}
            set_defaults(_pod(job)["containers"][index], report)
    return job


def _pod(job: Manifest) -> Manifest:
    pod: Manifest = job["spec"]["template"]["spec"]
    return pod


def _with_endpoint(job: Manifest, address: str) -> Manifest:
    containers, volumes = _pod(job)["containers"], _pod(job).setdefault("volumes", [])
    paths = [m["mountPath"].rstrip("/") for c in containers for m in c.get("volumeMounts", [])]
    if _FOLDER in paths or any(volume["name"] == _VOLUME for volume in volumes):
        return job  # the runtime has made its own arrangements
    owner = job["metadata"]["namespace"], job["metadata"]["labels"][names.TRAINJOB_LABEL]
    token = {"audience": progress.audience(*owner), "expirationSeconds": 3600, "path": "token"}
    # Optional, or a missing CA would keep the pod from starting.
    authority = {
        "name": progress.CA_CONFIG_MAP,
        "items": [{"key": progress.CA_KEY, "path": progress.CA_KEY}],
        "optional": True,
    }
    sources = [{"serviceAccountToken": token}, {"configMap": authority}]
    volumes.append({"name": _VOLUME, "projected": {"sources": sources}})
    variables = {
        progress.URL_VARIABLE: address + progress.route(*owner),
        progress.CA_VARIABLE: f"{_FOLDER}/{progress.CA_KEY}",
        progress.TOKEN_VARIABLE: f"{_FOLDER}/token",
    }
    for container in containers:
        set_defaults(container, variables)
        mount = {"name": _VOLUME, "mountPath": _FOLDER, "readOnly": True}
        container.setdefault("volumeMounts", []).append(mount)
        if address.startswith("https:"):  # a local run also knows the shell's proxy
            _bypass_proxy(container, urlsplit(address).hostname or "")
    return job


def _bypass_proxy(container: Manifest, host: str) -> None:
    """Kubeflow's SDK obeys these variables. An image's own list is unknown, and would be lost."""
    entries = {entry["name"]: entry for entry in container["env"]}
    sourced = any(not source.get("prefix") for source in container.get("envFrom", []))
    if not sourced and not any(name.lower() in _PROXIES for name in entries):
        return
    lists = {}
    for name in NO_PROXY:
        if "valueFrom" in entries.get(name, {}):
            entries[name]["name"] = f"SHUNTER_GIVEN_{name}"
            lists[name] = f"$(SHUNTER_GIVEN_{name})"
        elif name in entries:
            lists[name] = entries[name].get("value", "")
    # A reference to a variable that is not there stays as text, which matches no host.
    unknown = [f"$({name})" for name in NO_PROXY if sourced and name not in lists]
    for name in NO_PROXY:
        hosts = [lists[name]] if name in lists else [*lists.values(), *unknown]
        value = "*" if hosts == ["*"] else ",".join(filter(None, [*hosts, host]))
        set_env(container, [{"name": name, "value": value}])
