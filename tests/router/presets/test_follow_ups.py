"""Follow-up detection in the `default` preset."""

import pytest

from tests.support.policies import get_router

HARD_PROMPT = "Design a sharded, exactly-once payment queue and analyze its failure modes."
FOLLOW_UPS = [
    *("ok", "Sure, sounds good to me.", "yes, thanks", "Please carry on from where you stopped"),
    *("why?", "Are you sure?", "That didn't work, I get the same error as before.", "Make it shorter"),
    *("And what if a node dies halfway through?", "Postgres 15, about 2 TB", "Go with the second option"),
    *("Could you present that information as a table?", "Can you also cover retries?", "👍"),
    *("Vale, adelante con eso", "Sí, por favor", "D'accord, vas-y, écris la suite", "Ja, mach bitte weiter"),
    *("Tá bom, pode continuar então", "Хорошо, продолжай в том же духе", "好的，请继续写下去", "可以"),
    *("はい、その方針で進めてください", "続きをお願いします", "Selvä, jatka vain samalla tavalla", "Miksi?"),
    *(
        "Tamam, devam et lütfen",
        "네, 계속 진행해 주세요",
        "نعم، تابع من فضلك",
        "ठीक है, आगे बढ़ो",
        "Rendben, mehet",
    ),
    *(
        "And the third region?",
        "¿Y con dos réplicas?",
        "Aber reicht ein Knoten?",
        "А при двух узлах?",
        "では三台なら？",
    ),
    "<system-reminder>The task list is empty.</system-reminder>\ngo ahead",
    "<system-reminder>The task list is empty.</system-reminder>",
]
NEW_TURNS = [
    *("Thanks!", "ok thanks, bye", "Great. How many legs has an ant?", "2+2?", "Tell me a joke"),
    *(
        "Name a red fruit.",
        "Yes or no: is a tomato a fruit?",
        "ok, what time is it in Lima?",
        "Is Pluto a planet?",
    ),
    *("Which is faster, a horse or a hare?", "Translate cat into French", "Write a haiku about rain"),
    *("Otra cosa: ¿qué hora es?", "Muchas gracias", "Qui a peint la Joconde ?", "Wie spät ist es?"),
    *(
        "Qual é a capital do Peru?",
        "Сколько ног у паука?",
        "Спасибо!",
        "现在几点？",
        "讲个笑话",
        "猫有几条腿？",
    ),
    *("Andorra is in Europe, right?", "So, name a red fruit.", "E-mail or letter: which is quicker?"),
    *("ありがとう", "日本の首都は？", "Paljonko kello on?", "Kiitos!", "Saat kaç?", "ما هي عاصمة مصر؟"),
]


def route_conversation(*turns):
    messages = [
        message
        for turn in turns
        for message in ({"role": "assistant", "content": "Shall I?"}, {"role": "user", "content": turn})
    ]
    return get_router("default").route({"messages": messages[1:]})


@pytest.mark.parametrize("turn", FOLLOW_UPS)
def test_follow_up_inherits_tier_of_previous_task(turn):
    assert (
        route_conversation(HARD_PROMPT, turn)["tier"]
        == route_conversation(HARD_PROMPT)["tier"]
        != route_conversation(turn)["tier"]
    )


@pytest.mark.parametrize("turn", NEW_TURNS)
def test_new_easy_question_does_not_inherit_tier(turn):
    assert route_conversation(HARD_PROMPT, turn)["tier"] == "simple"


def test_consecutive_follow_ups_resolve_to_nearest_task():
    assert (
        route_conversation("Hi", HARD_PROMPT, "go on", "ok", "weiter")["score"]
        == route_conversation(HARD_PROMPT)["score"]
    )
    assert route_conversation(HARD_PROMPT, "Tell me a joke", "another", "yes please")["tier"] == "simple"


def test_harder_follow_up_uses_its_own_score():
    assert (
        route_conversation("Is 91 a prime?", "Now prove it")["score"]
        == route_conversation("Now prove it")["score"]
    )


def test_long_turn_is_not_a_follow_up():
    turn = "Yes, and on the way home I would like to pick up some flowers for my sister. " * 2
    assert route_conversation(HARD_PROMPT, turn)["score"] == route_conversation(turn)["score"]
