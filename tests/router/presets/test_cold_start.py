"""Chores on quoted text, short orders to build, and approved plans in the `default` preset."""

import pytest

from tests.support.policies import get_router

PASSAGE = (
    "We prove that the distributed consensus algorithm is linearizable, derive its worst-case latency, "
    "and analyze the Byzantine failure modes of the sharded database."
)
CHORES = [
    'Translate "%s" into Italian.',
    "Fix the typos in this paragraph:\n\n%s",
    "Put this in all caps: '%s'",
    "%s\n\nGive the text above a short title.",
    "Count the words:\n```\n%s\n```",
    "> %s\n\nWhat language is that?",
    "<text>%s</text> Make it more polite.",
    "Summarize the following.\n%s",
    "Tradúcelo al inglés: %s",
    "Ponle un título a este texto: «%s»",
    "Corrige l'orthographe : « %s »",
    "Übersetze „%s“ ins Deutsche.",
    "Fasse den folgenden Text zusammen:\n%s",
    "Traduza para o português: %s",
    "Придумай заголовок: %s",
    "请把下面这段话翻译成中文：%s",
    "“%s”这句话有多少个字？",
    "「%s」を日本語に訳してください。",
    "次の文を要約してください。%s",
]
NOT_CHORES = [
    'Translate "%s" into French, then prove the claim.',
    "Summarize this:\n%s\nThen prove that the bound is tight.",
    "%s\nWrite your answer in lowercase.",
    "Answer in bullet points: %s",
    "You are given a string of lowercase letters.\n%s",
    "Is the argument sound? %s",
    "Translate this to Rust:\n```\n%s\n```",
]
BUILD_ORDERS = [
    *("Build me a CRM.", "Write a ray tracer", "Make a Twitter clone", "Code Tetris", "Create an OS."),
    *("Can you build a spreadsheet?", "I need a booking app", "Write a C compiler.", "Make a weather app"),
    *("Crea un juego de ajedrez.", "Programa un blog", "Écris un compilateur.", "Fais-moi un site web"),
    *("Schreib eine Schach-Engine.", "Bau mir einen Webshop", "Crie um aplicativo.", "Faça um jogo"),
    *("Напиши компилятор.", "Сделай мне сайт", "写一个编译器", "做个网站", "ゲームを作って", "OSを書いて"),
]
HARD_PLANS = [
    ("I would redesign the scheduler as a lock-free queue, then prove it linearizable. OK?", "ok"),
    (
        "Plan:\n1. Diagnose the deadlock.\n2. Refactor the sharded database.\n3. Prove the fix.",
        "Sounds good!",
    ),
    ("Option: a lock-free, sharded database whose safety we prove. Interested?", "sure"),
    ("Want me to prove that the consensus protocol is safe?", "yes please"),
    ("Propongo diseñar una base de datos distribuida y demostrar que es correcta. ¿Empiezo?", "Sí, adelante"),
    ("Je vais concevoir un protocole distribué sans verrou, puis le prouver. D'accord ?", "Oui, vas-y"),
    ("Ich würde eine verteilte Datenbank entwerfen und die Korrektheit beweisen. Soll ich?", "Ja, gerne"),
    ("Vou projetar um banco de dados distribuído e provar que é correto. Pode ser?", "Sim"),
    ("Предлагаю спроектировать распределённую систему и доказать корректность. Начинать?", "Да, давай"),
    ("我的计划是设计一个分布式无锁队列，并证明其正确性。可以开始吗？", "好的"),
    ("まず分散データベースを設計し、正しさを証明します。進めてよろしいですか？", "はい"),
]


def route_turns(*turns):
    roles = ("user", "assistant")
    messages = [{"role": roles[index % 2], "content": turn} for index, turn in enumerate(turns)]
    return get_router("default").route({"messages": messages})


@pytest.mark.parametrize("template", CHORES)
def test_chore_is_scored_without_the_quoted_text(template):
    decision = route_turns(template % PASSAGE)
    assert decision["tier"] in ("simple", "moderate")
    assert decision["score"] == route_turns(template % "The cat sat on the mat.")["score"]


@pytest.mark.parametrize("template", NOT_CHORES)
def test_hard_task_on_quoted_text_is_not_a_chore(template):
    assert route_turns(template % PASSAGE)["tier"] in ("complex", "reasoning")


def test_chore_does_not_inherit_the_previous_tier():
    assert route_turns(PASSAGE, "Yes.", 'Make it uppercase: "good dog"')["tier"] == "simple"


@pytest.mark.parametrize("order", BUILD_ORDERS)
def test_short_order_to_build_is_not_simple(order):
    assert route_turns(order)["tier"] != "simple"


@pytest.mark.parametrize(
    "prompt", ["Write a haiku.", "Make a wish!", "Name a board game.", "Erzähl einen Witz"]
)
def test_other_short_order_is_simple(prompt):
    assert route_turns(prompt)["tier"] == "simple"


@pytest.mark.parametrize(("plan", "approval"), HARD_PLANS)
def test_approval_is_as_hard_as_the_plan(plan, approval):
    assert route_turns("Any ideas?", plan, approval)["tier"] in ("complex", "reasoning")
    assert route_turns("Any ideas?", plan, approval, "Step 1 is done.", "continue")["tier"] != "simple"


@pytest.mark.parametrize("reply", ["No, don't do it", "Thanks!", "What time is it?"])
def test_other_reply_does_not_inherit_the_plan(reply):
    assert route_turns("Any ideas?", HARD_PLANS[0][0], reply)["tier"] == "simple"


def test_approval_of_an_easy_offer_ignores_the_size_of_the_answer():
    joke = "A duck, a goose, and a swan walk into a pond, and nobody is surprised. " * 8
    assert route_turns("Tell me a joke", f"{joke}Want another one?", "yes")["tier"] == "simple"


def test_acknowledgement_of_an_answer_is_not_an_approval():
    assert route_turns("What is a ledger?", PASSAGE, "ok")["tier"] == "simple"
