"""`shunter data`. It runs `prepare`'s own code, which the command line may not import."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from shunter.api.errors import InvalidInput
from shunter.api.names import CACHE_VARIABLE, PREPARE_MODULE
from shunter.backends.base import BackendError
from shunter.backends.local.preflight import absolute_address, check_libraries
from shunter.backends.local.run_folder import shunter_home
from shunter.cli.output import say
from shunter.protocol.cache import CACHE_FOLDER
from shunter.protocol.logs import ERROR_PREFIX, FORMAT_VARIABLE
from shunter.training.objectives import parse_settings

_ASCII_MARKS = str.maketrans({"«": "[[", "»": "]]"})


def report_data(data: str, model: str, settings: Sequence[str]) -> None:
    parse_settings(settings, "settings")
    check_libraries([PREPARE_MODULE])
    addresses = [
        absolute_address(text if "://" in text else f"file://{text}", Path.cwd())
        for text in (data, model)
    ]
    command = [sys.executable, "-Pum", f"{PREPARE_MODULE}.preview", *addresses, *settings]
    variables = {CACHE_VARIABLE: str(shunter_home() / CACHE_FOLDER), "PYTHONIOENCODING": "utf-8"}
    variables[FORMAT_VARIABLE] = "text"
    marks = {} if "«".encode(sys.stdout.encoding, "ignore") else _ASCII_MARKS
    with subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.PIPE, encoding="utf-8"
    ) as process:
        for line in process.stdout or []:
            if line.startswith(ERROR_PREFIX):
                raise InvalidInput("", line.removeprefix(ERROR_PREFIX).strip())
            say(line.rstrip("\n").translate(marks))
    if process.returncode:
        raise BackendError(f"reading the data ended with exit status {process.returncode}")
