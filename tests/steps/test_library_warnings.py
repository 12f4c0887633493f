import sys

from tests.support.commands import run
from tests.support.web import Hub, serving

ADVICE = "You are sending unauthenticated requests to the HF Hub. Please set a HF_TOKEN."


class WarningHub(Hub):
    def respond(self, path, headers):
        code, body, *rest = super().respond(path, headers)
        warning = f"unauthenticated; {ADVICE}" if "/api/" in path else "other; The Hub closes today"
        return code, body, dict(*rest) | {"X-HF-Warning": warning}


def test_of_the_hubs_warnings_only_the_advice_to_log_in_is_left_out(tmp_path):
    env = {"STORAGE_URI": "hf://org/name", "SHUNTER_WORKSPACE": tmp_path, "HF_TOKEN": ""}
    with serving(WarningHub({"main": {"a.json": b"one"}}).handler()) as endpoint:
        env |= {"HF_ENDPOINT": endpoint, "HF_HOME": tmp_path / "hf"}
        done = run(sys.executable, "-m", "shunter_steps.initialize", "dataset", env=env, check=True)
    assert "The Hub closes today" in done.output
    assert ADVICE not in done.output
