import json
import sys

from shunter.api.names import PVC_ROOT
from shunter.backends.kubernetes.helper_pod import cache_pod
from shunter.backends.local.containers import expand
from tests.support.commands import run


def test_the_cache_pod_needs_no_shunter_in_its_image(tmp_path):
    (tmp_path / "cache/tokens/key").mkdir(parents=True)
    (container,) = cache_pod({"containers": [{}]}, "shared", [])["spec"]["containers"]
    words = [expand(word, {}) for word in container["command"][1:]]
    arguments = [tmp_path if word == PVC_ROOT else word for word in words]
    printed = run(sys.executable, "-S", *arguments, check=True).stdout  # without site-packages
    assert json.loads(printed)["name"] == "cache/tokens/key"
