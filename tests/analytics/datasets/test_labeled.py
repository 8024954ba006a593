import gzip
import json
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from analytics.datasets.labeled import build_request, read_labeled_prompts
from router.errors import TurnoutError

OUTCOMES = [{"model": "a", "quality": 1.0, "cost_usd": None}]
TRAIN_ROW = {"prompt": "é0", "split": "train", "outcomes": OUTCOMES}
TEST_ROW = {"prompt": "é1", "split": "test", "outcomes": OUTCOMES}


def write_dataset(path, rows):
    """Write `rows` in the format of `path`'s suffix. JSON Lines gets a BOM, CRLF and blank lines."""
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        content = "".join(json.dumps(row) + "\r\n\r\n" for row in rows).encode("utf-8-sig")
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def read_test_split(path):
    return list(read_labeled_prompts(str(path), "test"))


@pytest.mark.parametrize("file_name", ["data.parquet", "data.jsonl", "data.jsonl.gz"])
def test_each_format_yields_the_split_or_all_rows_if_unsplit(tmp_path, file_name):
    split_rows = [row | {"id": 1} for row in (TRAIN_ROW, TEST_ROW)]
    assert read_test_split(write_dataset(tmp_path / file_name, split_rows)) == [TEST_ROW]
    unsplit_rows = [{"prompt": row["prompt"], "outcomes": OUTCOMES} for row in split_rows]
    assert read_test_split(write_dataset(tmp_path / file_name, unsplit_rows)) == unsplit_rows


@pytest.mark.parametrize(
    ("file_name", "rows", "error_pattern"),
    [
        ("data.jsonl", [], "data.jsonl: .*no rows"),
        ("data.jsonl", [TRAIN_ROW], "`split` is `test`"),
        ("data.jsonl", [TEST_ROW, TEST_ROW | {"split": None}], "some rows .*`split`"),
        ("data.parquet", [TEST_ROW, TEST_ROW | {"split": "tset"}], "row 2: split: .*'tset'"),
        ("data.parquet", [TEST_ROW | {"outcomes": OUTCOMES * 2}], "row 1: outcomes: .*'a' has 2"),
        ("data.jsonl", [TEST_ROW, {"prompt": "Hi"}], "1 of 2 lines"),
        ("data.parquet", [{"question": "Hi", "outcomes": OUTCOMES}], "row 1: .*`prompt` or `request`"),
        ("data.parquet", [TEST_ROW | {"request": "{"}], "row 1: request: .*not valid JSON"),
        ("data.parquet", [TEST_ROW | {"request": '{"messages": 7}'}], "row 1: request: .*messages"),
        ("data.parquet", [TEST_ROW | {"request": {"n": 1}}], "row 1: request: .*`prompt`"),
        (
            "data.parquet",
            [TEST_ROW | {"outcomes": [{"model": "a", "quality": 7}]}],
            "row 1: outcomes.0.quality",
        ),
    ],
)
def test_invalid_dataset_error_names_the_cause(tmp_path, file_name, rows, error_pattern):
    path = write_dataset(tmp_path / file_name, rows)
    with pytest.raises(TurnoutError, match=error_pattern):
        read_test_split(path)


def test_split_ignores_case_and_surrounding_whitespace(tmp_path):
    rows = [TEST_ROW | {"split": split} for split in ("Test", " TEST ", "validation")]
    assert read_test_split(write_dataset(tmp_path / "data.jsonl", rows)) == [TEST_ROW] * 2


def test_invalid_parquet_error_names_the_file(tmp_path):
    path = tmp_path / "data.parquet"
    path.write_text("prompt,quality")
    with pytest.raises(TurnoutError, match=r"data\.parquet: not readable as Parquet"):
        read_test_split(path)


@pytest.mark.parametrize("file_name", ["data.parquet", "data.jsonl"])
@pytest.mark.parametrize("encode_request", [dict, json.dumps])
def test_request_is_built_from_the_whole_body_and_the_workload(tmp_path, file_name, encode_request):
    body = {
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "search"}}],
        "tenant": "acme",
        "workload": "from the body",
    }
    rows = [
        {"prompt": "ignored", "request": encode_request(body), "workload": "support", "outcomes": OUTCOMES},
        {"prompt": None, "request": encode_request(body), "workload": None, "outcomes": OUTCOMES},
        {"prompt": "Hello", "request": None, "workload": "chat", "outcomes": OUTCOMES},
    ]
    timestamp = datetime(2026, 1, 1, tzinfo=UTC)
    loaded_rows = read_test_split(write_dataset(tmp_path / file_name, rows))
    assert [build_request(row, index, timestamp) for index, row in enumerate(loaded_rows)] == [
        body | {"id": 0, "ts": timestamp, "workload": "support"},
        body | {"id": 1, "ts": timestamp},
        {"prompt": "Hello", "id": 2, "ts": timestamp, "tenant": "default", "workload": "chat"},
    ]


def test_request_is_dated_today_so_that_current_prices_apply():
    timestamp = build_request(TEST_ROW, 0)["ts"]
    assert timedelta(0) <= datetime.now(UTC) - timestamp < timedelta(days=1, minutes=1)


def test_csv_file_is_refused_with_one_error(tmp_path, capsys):
    (tmp_path / "data.csv").write_text("prompt,quality\nHi,1\n")
    with pytest.raises(TurnoutError, match="expected JSON Lines, got CSV"):
        read_test_split(tmp_path / "data.csv")
    assert not capsys.readouterr().err
