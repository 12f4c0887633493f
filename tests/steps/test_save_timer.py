"""The default time between saves."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shunter_steps.checkpoint.save_timer import SaveTimer

HOUR, MIB = 3600, 2**20


@pytest.mark.parametrize(
    ("cost", "hours", "restarts", "seconds"),
    [
        (2, 4, 0, 240),
        (2, 4, 3, 120),
        (2, 4, 99, 100),
        (2, 400, 0, 600),
        (60, 1, 9, 600),
        (0, 1, 0, 5),
    ],
)
def test_it_follows_the_cost_and_the_failures(cost, hours, restarts, seconds):
    assert SaveTimer(None, MIB, cost).interval(hours * HOUR, restarts) == pytest.approx(seconds)


@given(st.lists(st.floats(0, 100), min_size=1), st.floats(0, 1e7), st.integers(0, 1000))
def test_saves_like_the_last_take_at_most_2_percent_unless_ten_minutes_have_passed(
    costs, held, restarts
):
    timer = SaveTimer(None, MIB)
    for cost in costs:
        timer.add(cost)
    assert min(600, 49.99 * costs[-1]) <= timer.interval(held, restarts) <= 600


def test_before_the_first_save_the_size_decides():
    assert SaveTimer(None, 50 * MIB).interval(1, 0) == 50
    assert SaveTimer(None, 20_000 * MIB).interval(1, 0) == 600


def test_the_jobs_own_interval_rules():
    assert SaveTimer(7200, MIB, 0.1).interval(HOUR, 50) == 7200


def test_a_slow_background_write_spaces_the_saves():
    assert SaveTimer(None, MIB, 1, duration=50).interval(HOUR, 0) == 200
    assert SaveTimer(None, MIB, 1, duration=270).interval(HOUR, 0) == 600
