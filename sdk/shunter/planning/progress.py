"""What a job's pods get so that they can report: Kubeflow's variables, token and CA.

It is added to a planned Job last, since only whoever creates that knows the endpoint's address.
"""

from urllib.parse import urlsplit

from shunter.api import names
from shunter.api.base import Manifest
from shunter.planning.draft import mount_paths, set_defaults, set_values
from shunter.planning.merge import copy_json
from shunter.protocol import progress
from shunter.protocol.termination import REPORT_VARIABLE

DEFAULT_ENDPOINT = "https://shunter-operator.kubeflow-system.svc:10443"
NO_PROXY = ("no_proxy", "NO_PROXY")
_TOKEN_VOLUME, _TOKEN_DIRECTORY = "kubeflow-trainer-token", "/var/run/secrets/kubeflow/trainer"
_PROXIES = ("https_proxy", "all_proxy", "no_proxy")
_CACHING_MODULES = {names.INITIALIZER_MODULE, names.PREPARE_MODULE}


def is_trainer(job: Manifest) -> bool:
    labels = job["spec"]["template"]["metadata"]["labels"] | job["metadata"]["labels"]
    return bool(labels.get(names.ANCESTOR_LABEL) == names.Role.TRAINER)


def with_reporting(job: Manifest, endpoint: str | None) -> Manifest:
    """Return the Job with what its pods need to report: Kubeflow's variables, token and CA."""
    if is_trainer(job):
        return _with_endpoint(copy_json(job), endpoint) if endpoint else job
    for index, container in enumerate(_pod(job)["containers"]):
        if _CACHING_MODULES.intersection(container.get("command", [])):
            path, job = container.get("terminationMessagePath"), copy_json(job)
            report = {REPORT_VARIABLE: path or "/dev/termination-log"}
            set_defaults(_pod(job)["containers"][index], report)
    return job


def _pod(job: Manifest) -> Manifest:
    pod: Manifest = job["spec"]["template"]["spec"]
    return pod


def _with_endpoint(job: Manifest, endpoint: str) -> Manifest:
    containers, volumes = _pod(job)["containers"], _pod(job).setdefault("volumes", [])
    is_mounted = any(_TOKEN_DIRECTORY in mount_paths(container) for container in containers)
    if is_mounted or any(volume["name"] == _TOKEN_VOLUME for volume in volumes):
        return job  # the runtime mounts its own token
    owner = job["metadata"]["namespace"], job["metadata"]["labels"][names.TRAINJOB_LABEL]
    token = {"audience": progress.audience(*owner), "expirationSeconds": 3600, "path": "token"}
    # Optional, or a missing CA would keep the pod from starting.
    ca = {
        "name": progress.CA_CONFIG_MAP,
        "items": [{"key": progress.CA_KEY, "path": progress.CA_KEY}],
        "optional": True,
    }
    sources = [{"serviceAccountToken": token}, {"configMap": ca}]
    volumes.append({"name": _TOKEN_VOLUME, "projected": {"sources": sources}})
    variables = {
        progress.URL_VARIABLE: endpoint + progress.route(*owner),
        progress.CA_VARIABLE: f"{_TOKEN_DIRECTORY}/{progress.CA_KEY}",
        progress.TOKEN_VARIABLE: f"{_TOKEN_DIRECTORY}/token",
    }
    for container in containers:
        set_defaults(container, variables)
        mount = {"name": _TOKEN_VOLUME, "mountPath": _TOKEN_DIRECTORY, "readOnly": True}
        container.setdefault("volumeMounts", []).append(mount)
        if endpoint.startswith("https:"):  # the local runner handles the shell's proxy itself
            _bypass_proxy(container, urlsplit(endpoint).hostname or "")
    return job


def _bypass_proxy(container: Manifest, host: str) -> None:
    """Add `host` to NO_PROXY, but only if the job sets a proxy: it hides the image's own list."""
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
        set_values(container, {name: value})
