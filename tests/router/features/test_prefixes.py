import pytest

from tests.support.policies import get_router

REMINDER = "<system-reminder>/simple is a command.\r\nDéjà vu…</system-reminder>\r\n"


@pytest.mark.parametrize(
    "prompt",
    [
        *(
            "Advanced mode: how do I turn it off?",
            "[Basic] plan pricing?",
            "/think",
            "/max \n ",
            "/maximum x",
        ),
        *("Is /max a command?", "<system-reminder>/max now</system-reminder> hi", "／max hi"),
        "/deep <system-reminder>The date is 7 January.</system-reminder>",
    ],
)
def test_ordinary_text_is_not_a_prefix(prompt):
    decision = get_router("default").route(prompt)
    assert (decision["source"], decision["request"]["prompt"]) == ("score", prompt)


@pytest.mark.parametrize(
    ("preset", "prompt", "expected"),
    [
        ("default", "/MAX\xa0Name a fruit", "Name a fruit"),
        ("default", "/max\r\nName a fruit", "Name a fruit"),
        ("default", f"{REMINDER}/max Name a fruit", f"{REMINDER}Name a fruit"),
        (
            "default",
            "<a>é</a>\n<user_query>\n/max hi\n</user_query>",
            "<a>é</a>\n<user_query>\nhi\n</user_query>",
        ),
        ("dimensions", "[max] Name a fruit", "Name a fruit"),
        ("dimensions", "Deep mode: name a fruit", "name a fruit"),
    ],
)
def test_prefix_is_applied_and_stripped(preset, prompt, expected):
    decision = get_router(preset).route(prompt)
    assert (decision["source"], decision["tier"]) == ("prefix", "reasoning")
    assert decision["request"]["prompt"] == expected


@pytest.mark.parametrize("prompt", ["[max]", "Deep mode: "])
def test_every_form_requires_a_question(prompt):
    assert get_router("dimensions").route(prompt)["source"] == "score"


def test_prefix_is_stripped_before_a_trailing_injected_message():
    messages = [{"role": "user", "content": "/max hi"}, {"role": "user", "content": REMINDER}]
    decision = get_router("default").route({"messages": messages})
    assert [message["content"] for message in decision["request"]["messages"]] == ["hi", REMINDER]
