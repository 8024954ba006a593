"""The `default` preset on the messages that agent harnesses send. The formats follow the real clients."""

import pytest

from router.errors import BadPolicy
from tests.support.policies import TOOL, TOOL_LOOP, get_four_tier_router, get_router, make_user_message

HARD_PROMPT = "Find the root cause of the deadlock in our sharded queue, and prove that your fix is correct."
RULES = "Analyze each error, refactor the architecture for concurrency, and optimize every SQL query. " * 4
IMAGE = {"type": "image_url", "image_url": {"url": "https://files.example/a.png"}}

ENVELOPES = {
    "copilot": f"<attachments>\n{RULES}</attachments>\n<userRequest>\n%s\n</userRequest>\n<x>y</x>",
    "cursor": f"<additional_data><files>{RULES}</files></additional_data>\n<user_query>%s</user_query>",
    "cursor mention": f"<rules>Obey the <user_query> tag. {RULES}</rules>\n<user_query>\n%s\n</user_query>",
    "cline": f"<task>\n%s\n</task>\n<file_content>{RULES}</file_content>\n<environment_details>",
    "roo": f"<user_message>\n%s\n</user_message>\n<environment_details>{RULES}</environment_details>",
    "codex ide": f"# Context from my IDE setup:\n\n{RULES}\n\n## My request for Codex:\n%s\n",
    "codex rules": f"# AGENTS.md instructions for /app\n\n<INSTRUCTIONS>\n{RULES}\n</INSTRUCTIONS>\n%s",
    "upper case": f"<USER_REQUEST>\n%s\n</USER_REQUEST>\n<ADDITIONAL_METADATA>{RULES}</ADDITIONAL_METADATA>",
    "gemini files": f"%s\n--- Content from referenced files ---\n{RULES}\n--- End of content ---",
    "aider": f"%s\n\n# *SEARCH/REPLACE block* Rules:\n\n{RULES}",
    "unknown leading": f'<repoMap depth="2">\n<file>{RULES}</file>\n</repoMap>\n<open-tabs/>\n%s',
    "unknown trailing": f"%s\n\n<terminal_state>\n{RULES}\n</terminal_state>\n<info-msg>{RULES}</info-msg>\n",
}
INJECTED_MESSAGES = [
    f"<environment_context>{RULES}</environment_context>",
    f"<permissions>\n{RULES}\n</permissions>",
    f"# AGENTS.md instructions for /app\n\n{RULES}",
    f"## Project rules\n{RULES}",
    f"[Reminder] {RULES}",
    "System: Please continue.",
]
TEXT_TOOL_STEPS = [
    ("Reading it.", "[read_file for 'a.py'] Result:\n<answer>42</answer>"),
    ("I am done.", "[ERROR] You did not use a tool in your previous response! Please retry with a tool use."),
    ("Thought: look", f"Observation: {RULES}"),
    ("```bash\nls\n```", f"<returncode>0</returncode>\n<output>{RULES}</output>"),
    ("Calling.", f"<tool_response>\n{RULES}\n</tool_response>"),
    ("Calling.", "Tool result (grep): What is the capital of Peru?"),
    ('<tool_call>{"name": "ls"}</tool_call>\n', RULES),
    ("Action: search\nAction Input: queue", "Nothing was found."),
]
HOUSEKEEPING_PROMPTS = [
    f"### Task:\nGenerate a concise, 3-5 word title with an emoji summarizing the chat history.\n{RULES}\n"
    f"<chat_history>\nUSER: {HARD_PROMPT}\n</chat_history>",
    f"### Task:\nGenerate 1-3 broad tags categorizing the main themes of the chat history.\n{HARD_PROMPT}",
    f"### Task:\nSuggest 3-5 relevant follow-up questions that the user might ask next.\n{HARD_PROMPT}",
    f"Please write a 5-10 word title for the following conversation:\n\nUser: {HARD_PROMPT}",
    f"<transcript>\n{HARD_PROMPT}\n</transcript>\nCome up with a short title for the above.",
    "Read HEARTBEAT.md if it exists. If nothing needs attention, reply HEARTBEAT_OK.",
    f"Text only.\n\nYour task is to create a detailed summary of the conversation so far.\n{RULES}",
    f"You are performing a CONTEXT CHECKPOINT COMPACTION. Create a handoff summary.\n\nInclude:\n{RULES}",
    f"Provide a detailed prompt for continuing our conversation above. {RULES}",
    f"Summarize our conversation so far. {RULES}",
    "First, reason in your scratchpad. Then, generate the <state_snapshot>.",
]


def make_assistant_message(content):
    return {"role": "assistant", "content": content}


def route_messages(*messages, router=None, **fields):
    messages = [make_user_message(message) if type(message) is not dict else message for message in messages]
    return (router or get_router("default")).route({"messages": messages, **fields})


@pytest.mark.parametrize("question", ["hello", HARD_PROMPT, "Wie spät ist es?"])
@pytest.mark.parametrize("client", ENVELOPES)
def test_envelope_does_not_change_signals(client, question):
    decision = route_messages(ENVELOPES[client] % question)
    assert decision["signals"] == route_messages(question)["signals"]
    assert decision["request"]["messages"][0]["content"] == ENVELOPES[client] % question


@pytest.mark.parametrize(
    "prompt",
    [
        f"<problem_statement>\n{HARD_PROMPT}\n</problem_statement>\nGo.",
        f"<my_notes>\n{HARD_PROMPT}\n</my_notes>\nDo this.",
        f"Work through:\n<exam_part>\n{HARD_PROMPT}\n</exam_part>",
        f"<my_notes>{HARD_PROMPT}</my_notes>",
        f"{HARD_PROMPT} The template is:\n<user_query>hi</user_query>",
        f"<task>Solve it</task>\n<problem>{HARD_PROMPT}</problem>",
        f"## Project rules\nBe brief.\n\n{HARD_PROMPT}",
        f"Observation: the queue hangs. {HARD_PROMPT}",
        f"{HARD_PROMPT} Then generate a title for this conversation.",
    ],
)
def test_users_own_tags_and_labels_are_scored(prompt):
    assert route_messages(prompt)["tier"] in ("complex", "reasoning")


@pytest.mark.parametrize("question", ["Name a red fruit.", HARD_PROMPT])
@pytest.mark.parametrize("injected", INJECTED_MESSAGES, ids=lambda text: text[:20])
def test_injected_message_is_not_the_question(injected, question):
    expected = route_messages(question)["signals"]
    assert route_messages(question, injected)["signals"] == expected
    assert route_messages(injected, question)["signals"] == expected
    in_loop = route_messages(question, *TOOL_LOOP, injected, tools=[TOOL])
    assert (in_loop["signals"], in_loop["constraints"]["tool_loop"]) == (expected, True)


@pytest.mark.parametrize("question", ["Name a red fruit.", HARD_PROMPT])
@pytest.mark.parametrize(("call", "output"), TEXT_TOOL_STEPS, ids=lambda text: text[:20])
def test_tool_output_in_user_text_continues_the_loop(call, output, question):
    decision = route_messages(question, *[make_assistant_message(call), output] * 3)
    assert decision["signals"] == route_messages(question)["signals"]
    assert decision["constraints"]["tool_loop"]


def test_feedback_in_tool_output_is_a_new_turn():
    feedback = f"[attempt_completion] Result:\nThe user has replied.\n<feedback>\n{HARD_PROMPT}\n</feedback>"
    decision = route_messages("hi", make_assistant_message("Done."), feedback)
    assert decision["signals"] == route_messages(HARD_PROMPT)["signals"]
    assert "tool_loop" not in decision["constraints"]


def test_tool_images_continue_the_loop_but_a_new_question_ends_it():
    images = [[{"type": "text", "text": "Screenshot from the call:"}, IMAGE], [IMAGE]]
    in_loop = route_messages(HARD_PROMPT, *TOOL_LOOP, *images, tools=[TOOL])
    assert in_loop["constraints"]["tool_loop"]
    assert "vision" in in_loop["constraints"]["needs"]
    interrupted = route_messages(HARD_PROMPT, *TOOL_LOOP, "Stop. What time is it?", tools=[TOOL])
    assert (interrupted["tier"], interrupted["constraints"].get("tool_loop")) == ("simple", None)


@pytest.mark.parametrize("prompt", HOUSEKEEPING_PROMPTS, ids=lambda text: text[:40])
def test_housekeeping_call_gets_a_low_tier(prompt):
    for history in ([], [HARD_PROMPT, make_assistant_message("Fixed.")]):
        assert route_messages(*history, prompt)["tier"] in ("simple", "moderate")


def test_housekeeping_system_prompt_applies_only_without_tools():
    messages = ({"role": "system", "content": "You are a title generator. Output only a title."}, HARD_PROMPT)
    assert route_messages(*messages)["tier"] == "simple"
    assert route_messages(*messages, tools=[TOOL])["tier"] == route_messages(HARD_PROMPT)["tier"]


def test_follow_up_skips_a_heartbeat():
    answer = make_assistant_message("Done.")
    decision = route_messages(HARD_PROMPT, answer, "Reply HEARTBEAT_OK if idle.", answer, "keep going")
    assert decision["score"] == route_messages(HARD_PROMPT)["score"]


@pytest.mark.parametrize("preset", ["default", "structural", "dimensions"])
def test_every_step_of_a_tool_loop_gets_one_route(preset):
    router = get_router(f'extends = "{preset}"\nexploration = 0.5')
    first_models = set()
    for loop_index in range(12):
        steps = [
            route_messages(f"Fix issue {loop_index}", *TOOL_LOOP * step, router=router, tools=[TOOL])
            for step in (0, 1, 4, 30)
        ]
        assert len({(step["model"], step["score"], step["constraints"]["turn_hash"]) for step in steps}) == 1
        first_models.add(steps[0]["model"])
    assert len(first_models) > 1


def test_child_policy_adds_client_patterns():
    router = get_four_tier_router(
        "reading.requests.ours = ['(?s)^TICKET.*ASK:(.*)']\nreading.tool_outputs.ours = ['^=> ']", "default"
    )
    decision = route_messages(f"TICKET {RULES} ASK: hi", make_assistant_message("ls"), "=> a", router=router)
    assert (decision["features"]["chars"], decision["constraints"]["tool_loop"]) == (2, True)


def test_step_of_a_stored_response_is_not_simple_and_has_no_shared_hash():
    step = {"type": "function_call_output", "call_id": "a", "output": "42"}
    decision = get_router("default").route({"previous_response_id": "resp_9", "input": [step]})
    assert decision["tier"] == "moderate"
    assert "turn_hash" not in decision["constraints"]


def test_request_pattern_without_a_group_is_rejected():
    with pytest.raises(BadPolicy, match="expected 1 capture group, got 0"):
        get_router("extends = 'default'\nreading.requests.ours = ['ASK:.*']")


@pytest.mark.parametrize(
    "template",
    [
        "--- CONTEXT ENTRY BEGIN ---\n{}--- CONTEXT ENTRY END ---\n\n"
        "--- USER MESSAGE BEGIN ---\nhi\n--- USER MESSAGE END ---",
        "Come up with a 4-word name for this chat:\n\n{}",
        "Suggest three follow-up questions for this conversation:\n{}",
        "Write a git commit message for this diff:\n{}",
    ],
)
def test_quoted_session_does_not_raise_the_tier(template):
    session = "Analyze the architecture, prove correctness and debug the distributed race condition.\n" * 20
    assert get_router("default").route(template.format(session))["tier"] in ("simple", "moderate")
