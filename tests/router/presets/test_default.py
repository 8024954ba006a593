"""The `default` preset on single turns: labeled prompts, wrappers and pasted content."""

import tomllib
from pathlib import Path

import pytest

from tests.support.policies import get_router

LABELED_PROMPTS = tomllib.loads(Path(__file__).with_name("labelled.toml").read_text(encoding="utf-8"))
HARD_PROMPT = "Refactor the distributed scheduler, debug its deadlock and prove the fix correct. "
JSON_BLOCK = '```json\n{"id": "m7", "subject": "Prove this algorithm", "thread": null}\n```'
WRAPPERS = [
    f"<system-reminder>\n{HARD_PROMPT * 30}\n</system-reminder>",
    f'<task_reminder priority="high">{HARD_PROMPT}</task_reminder>',
    f"<system>{HARD_PROMPT}</system>",
    f"<system_message>{HARD_PROMPT}</system_message>",
    f"<context>{HARD_PROMPT}</context>",
    f"<environment_details>\n<cwd>/srv/app</cwd>\n{HARD_PROMPT}</environment_details>",
    f"<user_instructions>{HARD_PROMPT}</user_instructions>",
    f"<ide_opened_file>{HARD_PROMPT}</ide_opened_file>",
    f"<ide_selection>{HARD_PROMPT}</ide_selection>",
    f"<local-command-stdout>{HARD_PROMPT}</local-command-stdout>",
    f"<memories>{HARD_PROMPT}</memories>",
    f"[System note: {HARD_PROMPT}]",
    'Message metadata:\r\n{\r\n  "topic": {"name": "Deadlock analysis"}\r\n}',
    f"Conversation info (untrusted metadata):\n{JSON_BLOCK}",
    f"Sender (untrusted metadata):\r\n{JSON_BLOCK}\r\n\r\nSlack thread context:\r\n{JSON_BLOCK}",
    f"Replied message (untrusted, for context):\n{JSON_BLOCK}",
    f"Request metadata:\n{JSON_BLOCK}",
    'Metadata: {"user": 4411, "topic": "Kubernetes deadlock analysis"}',
    "[Telegram Jo Example (@jo) id:4411 2027-01-02 09:30 UTC]",
    "[Sat 2027-01-02 09:30 GMT+1]",
    "[message_id: 18822]",
]


def route_request(request):
    return get_router("default").route(request)


def get_signal_names(prompt):
    return {signal["name"] for signal in route_request(prompt)["signals"]}


@pytest.mark.parametrize("group", LABELED_PROMPTS)
def test_labeled_prompts_get_an_acceptable_tier(group):
    tiers = {prompt: route_request(prompt)["tier"] for prompt in LABELED_PROMPTS[group]["prompts"]}
    assert {
        prompt: tier for prompt, tier in tiers.items() if tier not in LABELED_PROMPTS[group]["tiers"]
    } == {}


@pytest.mark.parametrize("question", ["Name a red fruit.", "谢谢！", "Beweise diesen Satz."])
@pytest.mark.parametrize("wrapper", WRAPPERS, ids=lambda wrapper: wrapper[:24])
def test_wrapper_changes_only_input_tokens(wrapper, question):
    unwrapped = route_request(question)
    for prompt in (f"{wrapper}\n\n{question}", f"{question}\n{wrapper}"):
        wrapped = route_request(prompt)
        assert wrapped["signals"] == unwrapped["signals"]
        assert wrapped["features"]["input_tokens"] > unwrapped["features"]["input_tokens"]
        assert wrapped["request"]["prompt"] == prompt


@pytest.mark.parametrize(
    "prompt",
    [
        "[2027-01-02 09:30:11 UTC] hi",
        "<user_query>hi</user_query>",
        f"[Chat messages since your last reply - for context]\nJo: {HARD_PROMPT}\n[Current message] hi",
        f"<system-reminder>{HARD_PROMPT}</system-reminder>hi<system-reminder>{HARD_PROMPT}</system-reminder>",
    ],
)
def test_envelope_is_removed_from_message(prompt):
    assert route_request(prompt)["features"]["chars"] == len("hi")


@pytest.mark.parametrize(
    "prompt",
    [
        f"Why does this fail to parse?\n{JSON_BLOCK}",
        f"Fix the metadata:\n{JSON_BLOCK}",
        f"<document>{HARD_PROMPT}</document> Is it right?",
        f"<instructions>{HARD_PROMPT}</instructions>",
        "<order_details>12 bolts</order_details> Is this valid XML?",
        "<svg>\n  <metadata>drawn in 2019</metadata>\n</svg>",
        "[Signal processing] What is aliasing?",
        "Chat context:\n```python\nchat = Context()\n```",
    ],
)
def test_pasted_content_is_preserved(prompt):
    assert route_request(prompt)["features"]["chars"] == len(prompt)


@pytest.mark.parametrize("role", ["system", "developer"])
def test_system_prompt_and_tool_definitions_do_not_affect_signals(role):
    messages = [
        {"role": role, "content": HARD_PROMPT * 50},
        {"role": "user", "content": "Quelle heure est-il ?"},
    ]
    tools = [{"type": "function", "function": {"name": "prove", "description": HARD_PROMPT}}] * 20
    assert (
        route_request({"messages": messages, "tools": tools})["signals"]
        == route_request(messages[1]["content"])["signals"]
    )


@pytest.mark.parametrize(
    "prompt",
    [
        "The designer approved an improved, waterproof terrier coat",
        "Il a éprouvé une grande joie et approuve tout",
        "Die Ausweise liegen im Scalawagen",
        "Недоказанное оставим на потом",
    ],
)
def test_keywords_do_not_match_inside_words(prompt):
    assert get_signal_names(prompt).isdisjoint({"reasoning", "analysis", "code"})


LOG = "2027-01-02 09:30:11 INFO [Worker-7] GET /api/v1/items?page=2, 200, 12.5ms\n" * 4000


@pytest.mark.parametrize("question", [HARD_PROMPT, "请找出这个死锁的根本原因，并证明修复是正确的。"])
def test_question_is_scored_at_either_end_of_large_input(question):
    for prompt in (LOG + question, f"{question}\n{LOG}"):
        assert route_request(prompt)["tier"] == "reasoning"


def test_large_input_alone_does_not_select_top_tier():
    assert (
        route_request("The ferry left at noon and the day was calm. " * 3000 + "When?")["tier"] == "moderate"
    )
    assert route_request(LOG + "Which worker is this?")["tier"] != "reasoning"


def test_boilerplate_phrase_does_not_lower_score_of_hard_request():
    request = "Design a sharded database for a ledger."
    assert route_request(f"Think step by step. {request}")["score"] >= route_request(request)["score"]


@pytest.mark.parametrize(
    ("prompt", "category"),
    [
        ("Wie sortiere ich eine Liste in Python?", "code"),
        ("Prove this theorem about polynomials", "math"),
        ("这份合同的违约条款有效吗？", "law"),
        ("Write a poem about rain", "writing"),
        ("Bonjour !", "chat"),
        ("Blue or green", "other"),
    ],
)
def test_prompt_gets_expected_category(prompt, category):
    assert route_request(prompt)["category"] == category
