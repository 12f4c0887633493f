import json

import pytest

from shunter.api.errors import InvalidInput
from shunter.api.limits import check_depth, parse_response

BRACKETS = '] \\" } \\\\'


def nested(depth):
    """Of lists and mappings in turn, with brackets in their text."""
    pairs = depth // 2
    return f'{{"{BRACKETS}": [' * pairs + "1" + f', "{BRACKETS}"]}}' * pairs


def test_the_limit_is_that_of_files():
    check_depth(json.loads(nested(64)), "spec")
    with pytest.raises(InvalidInput, match=r"spec: .*64"):
        check_depth([json.loads(nested(64))], "spec")


def test_what_python_cannot_read_is_cut_and_its_neighbours_are_whole():
    items = f"[{nested(10)}, {nested(9000)}, {nested(60)}, {nested(2000)}]"
    first, cut, third, _ = parse_response(f'{{"items": {items}}}'.encode())["items"]
    assert first == json.loads(nested(10))
    assert third == json.loads(nested(60))
    with pytest.raises(InvalidInput):
        check_depth(cut, "spec")
