import pytest

from streams.execution.council.reviews import Review, parse_review, summarize_reviews

MODELS_BY_LABEL = {"A": "x", "B": "y"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '{"ranking": ["B", "A"], "gain": {"A": 1, "B": 0.25}}',
            Review("x", ["y", "x"], {"x": 1, "y": 0.25}),
        ),
        ('A says {"ranking": ["A", "B"]}. {"ranking": ["Answer B", "a"]} Done.', Review("x", ["y", "x"], {})),
        ('{"ranking": ["A", "B"], "gain": {"A": 7, "B": NaN, "C": 0}}', Review("x", ["x", "y"], {})),
        ('{"ranking": ["A", "B"], "gain": {"A": true, "B": "0"}}', Review("x", ["x", "y"], {})),
        ('{"ranking": ["A", "A"]}', None),
        ('{"ranking": ["A"]}', None),
        ('{"ranking": ["A", "B", "C"]}', None),
        ('{"ranking": "AB"}', None),
        ('{"a":' * 100_000, None),
        ("", None),
    ],
    ids=range(10),
)
def test_review_counts_only_if_it_ranks_every_answer_once(text, expected):
    assert parse_review("x", text, MODELS_BY_LABEL) == expected


def test_opinion_of_an_own_answer_only_shows_self_preference():
    reviews = [
        Review("x", ["x", "y", "z"], {"x": 0}),
        Review("y", ["y", "z", "x"], {"x": 0.9}),
        Review("z", ["y", "x", "z"], {"x": 0.5}),
    ]
    assert summarize_reviews(reviews, chairman="x") == {
        "ranks": {"x": 2.5, "y": 1.5, "z": 2.5},
        "self_preferred": ["x"],
        "value_added": 0.7,
    }


def test_no_review_gives_no_rating():
    assert summarize_reviews([], chairman="x") == {}
