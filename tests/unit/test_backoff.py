import itertools

from farcast.model.backoff import Backoff


def test_pauses_grow_up_to_the_longest():
    assert list(itertools.islice(Backoff(0.25, 1.5, growth=2).pauses(), 5)) == [0.25, 0.5, 1, 1.5, 1.5]


def test_a_node_that_has_been_silent_for_months_still_gets_the_longest_pause():
    assert Backoff(0.1, 60).pause(10**6) == 60
