"""Synthetic data for the learned policy, in which each model's true quality is known."""

import random

from analytics.optimize.job import build_labeled_examples, learn_policy, load_store_examples
from analytics.optimize.objective import Objective
from analytics.scope import Scope
from analytics.store.reader import connect
from router import Router
from router.policy.loading import revise
from tests.support.policies import get_router

SMALL = "acme/small"
LARGE = "acme/large"
OTHER = "acme/other"
THREE_MODEL_TIERS = [{"name": "simple", "models": [SMALL, OTHER]}, {"name": "complex", "models": [LARGE]}]

# Every generated prompt is long enough for this policy to route it to the large model.
_RULE_POLICY_TOML = """
extends = "structural"
boundaries = [0.0]
exploration = 0.2
tiers = [{ name = "simple", models = ["acme/small"] }, { name = "complex", models = ["acme/large"] }]
[reading.follow_ups]
cues = ["go ahead"]
[signals.law]
keywords = ["tort", "statute"]
weight = 0
[models]
"acme/small" = { input_price = 0.1, output_price = 0.4, context_window = 32000 }
"acme/large" = { input_price = 3, output_price = 15, context_window = 200000, capabilities = ["tools", "vision"] }
"acme/other" = { input_price = 1, output_price = 2, context_window = 32000, capabilities = ["audio"] }
"""  # noqa: E501

_FILLER_WORDS = (
    "about after again along among around before below between beyond during except inside under".split()
)
# The (hard, easy) marker texts, which differ in numeric features, only in n-grams, or only in a word list.
_MARKERS = {"digits": ("12 345 6789", "so far gone"), "words": ("quasar", "pillow"), "list": ("tort", "tart")}


def build_rule_policy(**changes):
    return revise(get_router(_RULE_POLICY_TOML).policy, **changes)


def get_default_quality(model, is_hard):
    return {LARGE: 0.9, SMALL: 0.2 if is_hard else 0.9, OTHER: 0.5}[model]


def get_prompt_independent_quality(model, is_hard):
    return 0.9 if model == LARGE else 0.5


def generate_labeled_rows(
    row_count,
    marker="digits",
    seed=0,
    get_quality=get_default_quality,
    models=(SMALL, LARGE),
    get_cost=lambda model, is_hard: None,
):
    """Return labeled rows with an extra `hard` key. `get_quality` gives the probability of quality 1."""
    rng = random.Random(seed)

    def generate_row(is_hard):
        outcomes = [
            {
                "model": model,
                "quality": float(rng.random() < get_quality(model, is_hard)),
                "cost_usd": get_cost(model, is_hard),
            }
            for model in models
        ]
        return {"prompt": _generate_prompt(is_hard, rng, marker), "hard": is_hard, "outcomes": outcomes}

    return [generate_row(rng.random() < 0.5) for _ in range(row_count)]


def build_requests(rows, day=1):
    """Return a request per row, with the row in `metadata` for `get_label` to read."""
    timestamp = f"2026-01-{day:02}T00:00:00Z"
    return [
        {"id": f"{day}-{index}", "ts": timestamp, "prompt": row["prompt"], "metadata": row}
        for index, row in enumerate(rows)
    ]


def get_label(decision, model):
    return next(label for label in decision["metadata"]["outcomes"] if label["model"] == model)


def get_served_label(decision):
    return get_label(decision, decision["model"])


def learn_from_labels(rows, policy=None, use_text=True, **objective):
    policy = policy or build_rule_policy()
    examples = build_labeled_examples(rows, policy, use_text=use_text)
    return learn_policy(examples, policy, Objective(**objective))


def load_examples(store_directory, policy=None):
    with connect(store_directory) as db:
        return load_store_examples(db, policy or build_rule_policy(), Scope())


def learn_from_store(store_directory, policy=None, **objective):
    policy = policy or build_rule_policy()
    return learn_policy(load_examples(store_directory, policy), policy, Objective(**objective))


def route_rows(policy, rows):
    """Return `policy`'s decision for each row, without exploration."""
    router = Router(revise(policy, exploration=0))
    return [router.route(row["prompt"]) for row in rows]


def compute_true_quality(policy, rows):
    pairs = zip(route_rows(policy, rows), rows, strict=True)
    return sum(get_default_quality(decision["model"], row["hard"]) for decision, row in pairs) / len(rows)


def compute_model_share(model, policy, rows):
    return [decision["model"] for decision in route_rows(policy, rows)].count(model) / len(rows)


def _generate_prompt(is_hard, rng, marker):
    hard_text, easy_text = _MARKERS[marker]
    words = rng.choices(_FILLER_WORDS, k=rng.randint(16, 40))
    words.insert(rng.randrange(len(words)), hard_text if is_hard else easy_text)
    return " ".join(words)
