"""Tallies, from real shared memory. The oracle is the sequences of calls that they count."""

import os

from hypothesis import given, settings
from hypothesis import strategies as st

from meshift.elastic.controller.divergence import find_divergence
from meshift.elastic.job import UNBOUNDED
from meshift.elastic.keeper.activity import Activity
from meshift.elastic.keeper.snapshot_memory import nameless_file
from meshift.elastic.protocol.messages import BEGINS_STEP, LEAVES_LOOP

STEPS = st.lists(st.lists(st.sampled_from(["f#1", "f#2", "g#1"]), max_size=3), min_size=1)


def calls_of(steps):
    return [(k, what, "a.py:1") for k, step in enumerate(steps) for what in [BEGINS_STEP, *step]]


def tally(calls):
    activity, rows = Activity(file := nameless_file()), {}
    os.close(file)
    for step, what, line in calls:
        activity.enter_step(step)
        if (what, line) not in rows:
            rows[what, line] = activity.new_row(what, line)
        activity.count(rows[what, line])
    return activity.tally()


@settings(max_examples=200)
@given(STEPS, st.data())
def test_hosts_that_are_only_behind_have_not_parted(steps, data):
    calls = calls_of(steps)
    lengths = data.draw(st.lists(st.integers(1, len(calls)), min_size=2, max_size=4))
    assert not find_divergence({host: tally(calls[:n]) for host, n in enumerate(lengths)})


@settings(max_examples=200)
@given(STEPS, st.sampled_from(["f#1", "norm#1"]), st.data())
def test_extra_call_is_named_once_the_others_are_past_it(steps, what, data):
    calls = calls_of([*steps, []])
    at = data.draw(st.integers(1, len(calls) - 1))
    step = calls[at - 1][0]
    odd = tally([*calls[:at], (step, what, "a.py:9")])
    others = tally(calls)
    found = find_divergence({4: others, 5: odd, 6: others})
    # Another call of the same function can stand in for it, until the hosts come to rest.
    if what == "norm#1" or what not in [name for _, name, _ in calls]:
        words = f"At step {step}, a.py:9 called {what[:-2]} on host 5, and not on hosts 4, 6."
        assert found.message.startswith(words) and found.step == step
    odd = tally([*calls[:at], (step, what, "a.py:9"), *calls[at:]])
    assert "a.py:9" in find_divergence({4: others, 5: odd}, at_rest=True).message


@settings(max_examples=200)
@given(STEPS, st.data())
def test_extra_call_is_named_though_its_host_is_ahead_and_no_step_has_ended(steps, data):
    calls = calls_of([*steps, ["f#1"]])
    at = data.draw(st.integers(1, len(calls) - 1))
    odd = tally([*calls[:at], (calls[at - 1][0], "norm#1", "a.py:9"), *calls[at:]])
    assert not find_divergence({4: tally(calls[:at]), 5: odd})
    assert (
        "a.py:9 called norm on host 5"
        in find_divergence({4: tally(calls[: at + 1]), 5: odd}).message
    )


def test_call_is_named_though_the_others_have_ended_without_any():
    ended = Activity(file := nameless_file())
    os.close(file)
    ended.enter_step(UNBOUNDED)
    found = find_divergence({0: tally([(6, "norm#1", "a.py:9")]), 1: ended.tally()})
    assert found.message.startswith("At step 6, a.py:9 called norm on host 0, and not on host 1.")


def test_same_call_from_two_lines_is_no_parting():
    first, other = (tally([(0, "f#1", line)]) for line in ("a.py:1", "a.py:2"))
    assert not find_divergence({0: first, 1: other}, at_rest=True)


def test_call_that_holds_a_host_up_is_named_before_the_loop_that_the_others_then_leave():
    start = [(7, BEGINS_STEP, "a.py:1")]
    others = tally([*start, (7, BEGINS_STEP, "a.py:5"), (7, LEAVES_LOOP, "a.py:5")])
    found = find_divergence({0: tally([*start, (7, "sample#1", "a.py:3")]), 1: others, 2: others})
    assert "a.py:3 called sample on host 0, and not on hosts 1, 2" in found.message
