import os

import pytest

from shunter_steps.telemetry.transport import nccl_transport

INFO, WARN = "node-0:7:9 [0] NCCL INFO", "node-0:7:9 [0] init:12 NCCL WARN"
PLUGIN = f"{INFO} Using network Libfabric\n"


@pytest.mark.parametrize(
    ("text", "transport", "warning"),
    [
        (f"{INFO} NET/OFI Selected Provider is efa (found 16 nics)\n{PLUGIN}", "efa", None),
        (f"{INFO} NET/OFI Selected provider is tcp, fabric is x\n{PLUGIN}", "tcp", "aws-ofi-nccl"),
        (
            f"{INFO} NET/OFI Selected provider is efa\n{WARN} NET/OFI no memory\n"
            f"{INFO} Using network Socket\n",
            "tcp",
            "asked for EFA (NET/OFI no memory)",
        ),
        pytest.param(None, "tcp", "fell back to TCP", id="no-log-and-no-libfabric"),
    ],
)
def test_what_nccl_chose(tmp_path, monkeypatch, caplog, text, transport, warning):
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "nccl-%p.log"))
    if text:
        (tmp_path / f"nccl-{os.getpid()}.log").write_text(text)
    assert nccl_transport() == {}
    monkeypatch.setenv("SHUNTER_EFA", "32")
    assert nccl_transport() == {"nccl_transport": transport}
    assert warning in caplog.text if warning else not caplog.text
