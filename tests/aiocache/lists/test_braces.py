import itertools
import tracemalloc

import pytest
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st

from aiocache._formats import braces

number = st.builds("{}{}".format, st.sampled_from(["", "0", "-", "-0"]), st.integers(0, 4))
ranges = st.one_of(
    st.builds("{{{}..{}{}}}".format, number, number, st.sampled_from(["", "..2", "..-3", "..0"])),
    st.sampled_from(["{a..d}", "{f..b..2}", "{}", "{x}"]),
)
patterns = st.recursive(
    st.one_of(st.sampled_from(["", "a", "/b,c", "\\"]), ranges),
    lambda inner: st.one_of(
        st.lists(inner, min_size=2, max_size=3).map("".join),
        st.lists(inner, min_size=1, max_size=3).map(lambda some: "{" + ",".join(some) + "}"),
    ),
    max_leaves=5,
)


@given(patterns)
def test_the_same_names_as_braceexpand(pattern):
    expected = list(braceexpand(pattern, escape=False))
    assert list(braces.expand(pattern)) == expected
    assert braces.count(pattern) == len(expected)


def test_a_long_range_streams():
    tracemalloc.start()
    try:
        first = list(itertools.islice(braces.expand("{a,b}/{00000000..99999999}.jpg"), 2))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert first == ["a/00000000.jpg", "a/00000001.jpg"]
    assert peak < 1_000_000


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("{0..99999999999999999999999}", "more than 1,000,000,000"),
        ("{a,b}" * 40, "more than 1,000,000,000"),
        ("{x,{0..9999999}}", "more than 1,000,000 "),
        ("{" * 500 + "}" * 500, "more than 100 braces"),
        ("http://u:hunter2@h/{1..2", "pair up"),
        ("a}b{", "pair up"),
    ],
)
def test_refusals(pattern, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        braces.expand(pattern)
    assert "hunter2" not in str(caught.value)
