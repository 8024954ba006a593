import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.policies import get_router

FRAGMENTS = [
    *(
        "Démontre que",
        "le théorème",
        "Beweise für",
        "증명하세요",
        "デバッグして",
        "докажи её",
        "请证明，",
        "x²…",
    ),
    *(
        "prove it",
        "step by step",
        "/max",
        "Translate:",
        '"ﬁn"',
        "```",
        "~~~",
        "\n",
        "\n\n",
        "yes",
        "?",
        "Ｃ＋＋",
    ),
    *("<system-reminder>é</system-reminder>", "Metadata: {}", "<user_query>", "</user_query>"),
]
VARIANTS = {
    "NFD": lambda text: unicodedata.normalize("NFD", text),
    "NFKC": lambda text: unicodedata.normalize("NFKC", text),
    "NFKD": lambda text: unicodedata.normalize("NFKD", text),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "narrow no-break spaces": lambda text: text.replace(" ", "\u202f"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
}
COMPARED_KEYS = ("tier", "model", "score", "source", "signals", "matches", "category")


@pytest.mark.parametrize("preset", ["default", "structural", "dimensions", "council"])
@given(
    turns=st.lists(st.lists(st.sampled_from(FRAGMENTS), min_size=1).map(" ".join), min_size=1, max_size=3),
    variant=st.sampled_from(list(VARIANTS)),
)
def test_equivalent_text_gets_the_same_decision(preset, turns, variant):
    def route_turns(texts):
        roles = ("user", "assistant")
        messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]
        decision = get_router(preset).route({"messages": messages})
        return {key: decision[key] for key in COMPARED_KEYS}

    assert route_turns(map(VARIANTS[variant], turns)) == route_turns(turns)
