"""The sweep syntax means what it means to Hydra, and values keep their text."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from farcast.formats.sweeps import split_sweep, sweep_overrides
from farcast.model.errors import InputError

SWEEPS = [
    *("a,b", " a , b c ", "choice(a)", "choice(1,2.5,x)", "'a,b',\"c'd\"", r"a\,b,c", "[1,2],[3,[4]]", "{a: 1},{a: 2}"),
    *("range(3)", "range(1,10,4)", "range(3,0,-1)", "range(0,1,0.25)", "range(0.5,2,0.5)", "range(start=1,stop=3)"),
    *("sort(3,10,2)", "sort(b,a,reverse=true)", "sort(range(3),reverse=true)", "tag(log,choice(1,2))"),
    *("int(1.5,2.5)", "float(range(2))", "str(choice(a,b))", "bool(0,1)", "int(3.5),4"),
    r"'a\\','b\c','d\\\'e'",
]


def values(text):
    (axis,) = split_sweep([f"key={text}"])[1]
    return [value for (value,) in axis.steps]


@pytest.mark.parametrize("text", SWEEPS)
def test_hydra_finds_the_same_values(text):
    parser = pytest.importorskip("hydra.core.override_parser.overrides_parser").OverridesParser.create()
    theirs = parser.parse_override(f"key={text.replace(': ', ':')}").sweep_iterator()
    assert list(map(yaml.safe_load, values(text))) == [getattr(value, "text", value) for value in theirs]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.text("a,'\"\\ ("), min_size=2, max_size=3, unique=True))
def test_the_items_of_a_steps_sweep_are_literal(items):
    (override,) = sweep_overrides({"key": items})
    assert values(override.removeprefix("key=")) == items


def test_values_keep_their_text():
    assert values("1e-3,007,3.10,no,'',it's") == ["1e-3", "007", "3.10", "no", "", "it's"]
    assert values("range(0.1,0.4,0.1)") == ["0.1", "0.2", "0.3"]
    assert sorted(values("shuffle(range(3))")) == ["0", "1", "2"]
    assert split_sweep(["a=1,2", "++a='x,y'", "~b"]) == (["a=x,y", "~b"], [])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from([*"(),'\"[]{}\\= 1-._e", "range", "sort", "int", "tag", "stop=", "reverse=", "choice"]))
)
def test_any_text_is_a_sweep_or_a_clear_error(parts):
    try:
        shared, axes = split_sweep([f"key={''.join(parts)}"])
    except InputError as error:
        shared, axes = [str(error)], []
    assert len(shared) + len(axes) == 1
