import pytest

from router.errors import TurnoutError
from router.events.codec import parse_outcome
from router.outcome_files import OutcomeFileReader

EXPECTED = [
    {"decision_id": "a1", "quality": 0.8, "input_tokens": 1234},
    {"decision_id": "007", "quality": 1},
]


def read_outcomes(tmp_path, content, file_name="ratings.csv"):
    path = tmp_path / file_name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(OutcomeFileReader(path, lambda payload, *_: parse_outcome(payload)))


@pytest.mark.parametrize(
    "content",
    [
        "decision_id,quality,input_tokens\na1,0.8,1234\n007,1,\n",
        "\ufeffsep=;\r\nDecision ID;Quality;Input tokens\r\na1;0,8;1.234\r\n;;\r\n007;1;\r\n",
        'Ratings, week 1\r\rdecisionId,note,quality,input_tokens\ra1,"x,\r""y""",80%,"1,234"\r007,,TRUE,N/A',
        "decision_id\tquality\tinput_tokens\n a1 \t.8\t1 234\n007\t1\n".encode("utf-16"),
        "decision_id,quality,input_tokens,note\na1,8E-01,1234.0,café\n007,1,,\n".encode("cp1252"),
        '{"decision_id": "a1", "quality": 0.8, "input_tokens": 1234}\n{"decision_id": "007", "quality": 1}',
    ],
)
@pytest.mark.parametrize("file_name", ["ratings.csv", "ratings.txt"])
def test_spreadsheet_formats_are_read(tmp_path, content, file_name):
    assert read_outcomes(tmp_path, content, file_name) == EXPECTED


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("decision_id,rating,note\na,1,x", "only the keys decision_id, rating, note"),
        ("decision_id,quality\na,0,8", "expected 2 cells, got 3"),
        ("decision_id,quality\na,4", "quality: "),
        ("decision_id,quality\na,good", "quality: expected a number, got 'good'"),
        ("decision_id,quality\n1.23457E+31,1", "rounded number"),
        ("decision_id,quality\nAverage,0.75", "got 'Average'; delete the summary row"),
        ("decision_id,model,cost_usd\nGrand Total,m,3", "summary row"),
        ("decision_id;model;latency_ms\na;m;1.234", "'1.234' is ambiguous"),
    ],
)
def test_an_invalid_row_is_reported_with_its_line(tmp_path, capsys, content, expected_error):
    assert read_outcomes(tmp_path, content) == []
    message = capsys.readouterr().err
    assert "line 2: " in message
    assert expected_error in message


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("id,quality\na,1", "expected a header row with decision_id.* id, quality"),
        ("decision_id,quality,Quality\na,1,0", "one column for quality"),
        ('decision_id,quality\n"a,1\nb,1', "line 2: invalid CSV quoting"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_an_unreadable_file_is_refused(tmp_path, content, expected_error):
    with pytest.raises(TurnoutError, match=expected_error):
        read_outcomes(tmp_path, content)
