from pathlib import Path

import pytest

from shunter.api.errors import InvalidInput
from shunter.api.uris import FileUri, HubUri, S3Uri, parse_uri


@pytest.mark.parametrize(
    ("text", "uri"),
    [
        ("hf://org/name", HubUri("org/name", None, "")),
        (" HF://org/name/ ", HubUri("org/name", None, "")),
        ("hf://gpt2", HubUri("gpt2", None, "")),
        ("hf://org/name@v1/data/a.json", HubUri("org/name", "v1", "data/a.json")),
        ("hf://datasets/org/name@refs/pr/3/data", HubUri("org/name", "refs/pr/3", "data")),
        ("hf://org/name@feature%2Fx", HubUri("org/name", "feature/x", "")),
        ("s3://bucket/a b/c", S3Uri("bucket", "a b/c")),
        ("s3://bucket", S3Uri("bucket", "")),
        ("file:///data/a b.json", FileUri(Path("/data/a b.json"))),
    ],
)
def test_uris(text, uri):
    assert parse_uri(text, "field") == uri


@pytest.mark.parametrize(
    "text", ["", "org/name", "gs://a", "hf://", "hf://a/b/../c", "file://", "s3://me:hunter2@b/k"]
)
def test_bad_uris_are_refused_without_being_quoted(text):
    with pytest.raises(InvalidInput, match=r"^field: must") as refusal:
        parse_uri(text, "field")
    assert "hunter2" not in str(refusal.value)
