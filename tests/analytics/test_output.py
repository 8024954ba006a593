import pytest

from analytics.output import (
    escape_formula,
    format_dollars,
    format_percent,
    format_percentage_points,
    print_table,
)


def test_print_table_escapes_markup_and_control_characters(capsys):
    print_table(["[b]tenant"], [["[red]x[/red] :smile:"], ["\x1b[2J\n東京"]], title="[/title]")
    output = capsys.readouterr().out
    for expected in ("[b]tenant", "[red]x[/red] :smile:", r"\x1b[2J\n東京", "[/title]"):
        assert expected in output


def test_print_table_does_not_truncate_or_wrap_redirected_output(capsys):
    long_text = "word " * 100 + "end"
    print_table(["text"], [[long_text]])
    assert long_text in capsys.readouterr().out


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\tx", "\rx", " =1"])
def test_escape_formula_prefixes_an_apostrophe(text):
    assert escape_formula(text) == f"'{text}"


@pytest.mark.parametrize(
    ("amount", "expected"),
    [
        (1234.5, "$1,234.50"),
        (0.5, "$0.500"),
        (0.0000123, "$0.0000123"),
        (-2, "-$2.00"),
        (0, "$0.00"),
        (-1e-17, "$0.00"),
        (None, "–"),
    ],
)
def test_format_dollars_keeps_significant_digits(amount, expected):
    assert format_dollars(amount) == expected


@pytest.mark.parametrize(
    ("fraction", "expected"), [(0.5, "50.0%"), (1e-5, "<0.1%"), (-1e-17, "0.0%"), (None, "–")]
)
def test_format_percent_does_not_round_a_positive_fraction_to_zero(fraction, expected):
    assert format_percent(fraction) == expected


@pytest.mark.parametrize(("difference", "expected"), [(0.012, "+1.2 pt"), (-1e-9, "+0.0 pt")])
def test_format_percentage_points_is_signed_without_negative_zero(difference, expected):
    assert format_percentage_points(difference) == expected
