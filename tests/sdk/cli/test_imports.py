import sys

import pytest

import shunter
from tests.support.commands import BIN, ROOT
from tests.support.imports import modules_loaded_by

SLOW = {"torch", "transformers", "numpy", "kubernetes", "rich", "ssl", "http.client", "http.server"}
NOT_FOR_PLANNING = {
    "shunter.client",
    "shunter.ui",
    "shunter.backends.local.backend",
    "shunter.lifecycle.decide",
}


@pytest.mark.parametrize(
    ("arguments", "needless"),
    [(["--help"], {"pydantic"}), (["plan", ROOT / "examples/first-run/trainjob.yaml"], set())],
    ids=["help", "plan"],
)
def test_a_command_that_answers_at_once_loads_only_what_it_needs(arguments, needless):
    loaded = modules_loaded_by(BIN / "shunter", *arguments)
    assert "shunter.cli.app" in loaded
    assert not loaded & (SLOW | NOT_FOR_PLANNING | needless)


def test_the_package_loads_its_client_only_on_request():
    assert not modules_loaded_by(sys.executable, "-c", "import shunter") & (SLOW | {"pydantic"})
    assert set(shunter.__all__) <= set(dir(shunter))
    assert all(hasattr(shunter, name) for name in shunter.__all__)
    assert shunter.Runtime.__module__ == "shunter.client.types"
    assert not hasattr(shunter, "open_backend")
