import pytest

from analytics.optimize.objective import Objective, parse_shares, validate_shares
from router.errors import TurnoutError


def test_parse_shares_accepts_whitespace_percentages_and_a_trailing_comma():
    assert parse_shares(" t0 = .8, t1=20%, ") == {"t0": 0.8, "t1": 0.2}


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("", "TIER=SHARE.*''"),
        ("0.8", "TIER=SHARE.*'0.8'"),
        ("t0=80", "0 to 1.*'t0=80'"),
        ("t0=nan", "0 to 1.*'t0=nan'"),
        ("t0=0.5,t0=0.5", "duplicate tier 't0'"),
        ("t9=0.5", "unknown tier 't9'"),
        ("t0=0.8,t1=0.8", "sum to 1.6"),
        ("t0=0.1,t1=0.1,t2=0.1,t3=0.1", "sum to 0.4"),
    ],
)
def test_invalid_shares_error_names_the_flag_and_the_value(text, pattern):
    with pytest.raises(TurnoutError, match=f"--share: .*{pattern}"):
        validate_shares(parse_shares(text), ["t0", "t1", "t2", "t3"])


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"keep_quality": 98}, "--keep-quality .* got 98"),
        ({"keep_quality": 0}, "--keep-quality .* got 0"),
        ({"max_cost": float("nan")}, "--max-cost .* got nan"),
        ({"keep_quality": 1, "max_cost": 1}, "got --keep-quality and --max-cost"),
    ],
)
def test_invalid_objective_error_names_the_flag_and_the_value(fields, pattern):
    with pytest.raises(TurnoutError, match=pattern):
        Objective(**fields)
