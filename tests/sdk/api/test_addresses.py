from pathlib import Path

import pytest

from shunter.api.addresses import FileAddress, HubAddress, S3Address, parse_address
from shunter.api.errors import InvalidInput


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("hf://org/name", HubAddress("org/name", None, "")),
        (" HF://org/name/ ", HubAddress("org/name", None, "")),
        ("hf://gpt2", HubAddress("gpt2", None, "")),
        ("hf://org/name@v1/data/a.json", HubAddress("org/name", "v1", "data/a.json")),
        ("hf://datasets/org/name@refs/pr/3/data", HubAddress("org/name", "refs/pr/3", "data")),
        ("hf://org/name@feature%2Fx", HubAddress("org/name", "feature/x", "")),
        ("s3://bucket/a b/c", S3Address("bucket", "a b/c")),
        ("s3://bucket", S3Address("bucket", "")),
        ("file:///data/a b.json", FileAddress(Path("/data/a b.json"))),
    ],
)
def test_addresses(text, address):
    assert parse_address(text, "field") == address


@pytest.mark.parametrize(
    "text", ["", "org/name", "gs://a", "hf://", "hf://a/b/../c", "file://", "s3://me:hunter2@b/k"]
)
def test_bad_addresses_are_refused_without_being_quoted(text):
    with pytest.raises(InvalidInput, match=r"^field: must") as refusal:
        parse_address(text, "field")
    assert "hunter2" not in str(refusal.value)
