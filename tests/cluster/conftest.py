import pytest


@pytest.fixture(autouse=True)
def with_nodes(nodes):
    """Every test here runs real pods."""
