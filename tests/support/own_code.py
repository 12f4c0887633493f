"""The examples in examples/own-code."""

import re
import runpy
from types import SimpleNamespace

from tests.support.commands import ROOT


def example(name):
    return SimpleNamespace(**runpy.run_path(ROOT / f"examples/own-code/{name}.py"))


def going_on_from(lines):
    """The step at which the last attempt says that it began."""
    return int(re.findall(r"(?m)Going on from .*?(\d+)$", "\n".join(lines))[-1])
