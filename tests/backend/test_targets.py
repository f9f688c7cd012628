import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptxwheel.errors import TargetError
from ptxwheel.targets import choose_target, oldest_cuda, parse_target, parse_targets
from ptxwheel_build.config.target_ranges import parse_ranges
from tests.support.strategies import seeded, targets


def spellings(target):
    digits = f"{target.major}{target.minor}{target.suffix}"
    forms = [
        str(target),
        f"{target}+PTX",
        digits,
        f"{digits}-real",
        f"{digits}-virtual",
        f"SM_{digits}".upper(),
    ]
    return st.sampled_from(
        [*forms, target.sm, target.compute, f"-gencode arch={target.compute},code={target.sm}"]
    )


@seeded
@given(st.lists(targets(), min_size=1), st.sampled_from([" ", ";", ",", " ; ", "\n", ",\t"]), st.data())
def test_any_mix_of_spellings_gives_the_same_matrix(matrix, separator, data):
    words = [data.draw(spellings(target)) for target in matrix]
    assert parse_targets(separator.join(words)) == parse_targets(words) == tuple(sorted(set(matrix)))


@seeded
@given(st.text("0123456789.afb_-+ smPTX;") | st.text() | st.floats() | st.integers() | st.booleans())
def test_anything_else_is_read_faithfully_or_refused(value):
    try:
        target = parse_target(value)
    except TargetError as error:
        assert repr(value) in str(error)
    else:
        assert "".join(filter(str.isdigit, str(value))) == f"{target.major}{target.minor}"


@seeded
@given(st.sets(targets(), min_size=1), targets())
def test_the_chosen_target_runs_and_no_later_one_does(shipped, device):
    usable = [target for target in shipped if target.runs_on(device)]
    if not usable:
        with pytest.raises(TargetError, match=str(min(shipped))):
            choose_target(shipped, device)
        return
    chosen = choose_target(shipped, device)
    assert chosen in usable
    assert chosen.capability == max(target.capability for target in usable) <= device.capability


@pytest.mark.parametrize(
    ("shipped", "device", "chosen"),
    [
        ("7.5 8.0 9.0a 10.0", "8.9", "8.0"),
        ("7.5 8.0 9.0a 10.0", "9.0", "9.0a"),
        ("7.5 8.0 9.0a 10.0", "12.0", "10.0"),
        ("7.5 8.0 9.0a 10.0", "13.0", "10.0"),
        ("10.0 10.0f 10.0a", "10.0", "10.0a"),
        ("10.0 10.0f 10.0a", "10.3", "10.0f"),
        ("10.0 10.0f 10.0a", "12.0", "10.0"),
        ("8.0 9.0a", "10.0", "8.0"),
    ],
)
def test_choice(shipped, device, chosen):
    assert str(choose_target(parse_targets(shipped), parse_target(device))) == chosen


def test_generations_as_torch_names_them():
    assert parse_targets("Ampere;Hopper+PTX") == parse_targets("8.0 8.6 9.0")


@pytest.mark.parametrize("text", ["9.0b", "8.0a", "9.0f", "12", "8", "8.10", "native", "all"])
def test_misspelt_targets_are_named(text):
    with pytest.raises(TargetError, match=f"'{text}' is not a target"):
        parse_targets(f"8.0;{text}")


def test_the_oldest_assembler_knows_the_version_and_the_device():
    assert oldest_cuda((7, 0), parse_target("8.0")) == (11, 0)
    assert oldest_cuda((8, 6), parse_target("10.0")) == (12, 8)
    assert oldest_cuda((8, 6), parse_target("10.3")) == (12, 9)


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        (">=8.0", "8.0 8.6 9.0 9.0a 12.0"),
        ("< 8.0", "7.5"),
        (">=9.0,<12.0", "9.0 9.0a"),
        (">8.0 <=sm_90", "8.6 9.0 9.0a"),
        ("9.0a", "9.0a"),
        ("9.0", "9.0 9.0a"),
        ("9.0,!=9.0a", "9.0"),
        ("!=9.0", "7.5 8.0 8.6 12.0"),
        ("==8.0", "8.0"),
        ("8.0, 8.6", "8.0 8.6"),
        ([8.0, ">=12.0"], "8.0 12.0"),
    ],
)
def test_ranges(ranges, expected):
    matrix = parse_targets("7.5 8.0 8.6 9.0 9.0a 12.0")
    assert tuple(target for target in matrix if target in parse_ranges(ranges)) == parse_targets(expected)


@pytest.mark.parametrize("ranges", [">=9.0a", ">=", "", [], "=>8.0", "8.0-9.0", "~=8.0"])
def test_meaningless_ranges_are_refused(ranges):
    with pytest.raises(TargetError):
        parse_ranges(ranges)


@pytest.mark.parametrize("value", [10**5000, (10**5000, 0), "8" * 5000], ids=["number", "pair", "text"])
def test_a_huge_target_gets_a_short_error(value):
    with pytest.raises(TargetError, match="at most 100 characters") as caught:
        parse_target(value)
    assert len(str(caught.value)) < 200
