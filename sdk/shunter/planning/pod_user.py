"""The user and fsGroup of a pod whose runtime leaves them to the cluster.

OpenShift admits only the IDs that it has allotted to the namespace. Elsewhere nothing assigns any,
and a new block volume belongs to root. So they are added to a planned Job last, by its creator.
"""

import re
from collections.abc import Mapping

from shunter.api.base import Manifest
from shunter.api.names import DEFAULT_USER_LABEL

_DEFAULT_ID = 1000
_USERS, _GROUPS = "openshift.io/sa.scc.uid-range", "openshift.io/sa.scc.supplemental-groups"


def wants_default_user(job: Manifest) -> bool:
    return bool(job["metadata"]["labels"].get(DEFAULT_USER_LABEL) == "true")


def with_default_user(job: Manifest, namespace_annotations: Mapping[str, str]) -> Manifest:
    """Return the Job with a user and fsGroup, unless its runtime or a patch sets them.

    OpenShift admits only the IDs that it has allotted to the namespace. Other clusters assign none,
    and a new block volume belongs to root.
    """
    if not wants_default_user(job):
        return job
    user, group = (_first_id(namespace_annotations.get(key, "")) for key in (_USERS, _GROUPS))
    if user:
        ids = {"runAsUser": user, "fsGroup": group or user}
    else:
        ids = dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), _DEFAULT_ID)
    template = job["spec"]["template"]
    pod = template["spec"] | {"securityContext": ids | template["spec"].get("securityContext", {})}
    return job | {"spec": job["spec"] | {"template": template | {"spec": pod}}}


def _first_id(ranges: str) -> int | None:
    """Return the first ID of a range such as 1000680000/10000 or 1000680000-1000689999."""
    found = re.match(r"(\d{1,10})[/-]", ranges)
    return int(found[1]) if found else None
