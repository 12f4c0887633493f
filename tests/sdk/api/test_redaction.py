import json
import textwrap
from urllib.parse import quote

import pytest

from shunter.api.redaction import HIDDEN, redact_text, secret_values

VALUE = 'Zq7/x"K9+wLm2\\Rt5vBn8YcD4'
KEY = "-----BEGIN KEY-----\nMIIEvQIBADANBgkqhkiG9w0B\nAQEFAASCBKcwggSjAgEAAoIB\n-----END KEY-----\n"


@pytest.mark.parametrize(
    ("secret", "shown", "masked"),
    [
        pytest.param(VALUE, VALUE, HIDDEN, id="whole"),
        pytest.param(VALUE, json.dumps(VALUE), f'"{HIDDEN}"', id="json"),
        pytest.param(VALUE, repr(VALUE), f"'{HIDDEN}'", id="repr"),
        pytest.param(VALUE, quote(VALUE, safe=""), HIDDEN, id="in-a-url"),
        pytest.param(VALUE, VALUE[:15], HIDDEN, id="end-cut"),
        pytest.param(VALUE, VALUE[-15:], HIDDEN, id="start-cut"),
        pytest.param(VALUE, f"{VALUE[:5]}...{VALUE[-4:]}", f"{HIDDEN}...{HIDDEN}", id="shortened"),
        pytest.param(KEY, " ".join(KEY.split()), HIDDEN, id="on-one-line"),
        pytest.param(KEY, textwrap.indent(KEY.splitlines()[2], "> "), f"> {HIDDEN}", id="a-line"),
    ],
)
def test_a_known_value_is_masked_in_each_form(secret, shown, masked):
    assert redact_text(f"got {shown} here", [secret]) == f"got {masked} here"


def test_values_that_overlap_leave_nothing():
    assert redact_text("<abcdefghij>", ["abcdefg", "defghij"]) == f"<{HIDDEN}>"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("https://ann:p@ss@example.com/a", f"https://{HIDDEN}@example.com/a"),
        ("postgresql://ann:a/b+c@example.com/a", f"postgresql://{HIDDEN}@example.com/a"),
        (
            "https://example.com/a?X-Amz-Signature=9f&b=1",
            f"https://example.com/a?X-Amz-Signature={HIDDEN}&b=1",
        ),
    ],
)
def test_a_urls_credentials_are_masked_though_unknown(text, masked):
    assert redact_text(text) == masked
    assert redact_text(masked) == masked


def test_a_urls_password_is_masked_on_its_own_too():
    secrets = secret_values({"TRACKING_URI": "https://ann:open%20sesame@example.com"})
    assert redact_text("open sesame, open%20sesame", secrets) == f"{HIDDEN}, {HIDDEN}"


@pytest.mark.parametrize(
    "text",
    [
        "hf://org/name@main",
        "http://example.com:8080/org/name@main",
        "file:///data/a:b@c",
        "https://example.com/a?max_tokens=5",
        "wrote /home/ann/runs/job/output",
        "the training is true",
    ],
)
def test_other_text_stays(text):
    variables = {"A_TOKEN": "/home/ann/runs/job/token", "A_KEY": "training-bucket", "PASS": "true"}
    assert redact_text(text, secret_values(variables)) == text
