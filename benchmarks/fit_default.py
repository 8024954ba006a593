"""python -m benchmarks.fit_default DIRECTORY [--write]: evaluate `default`, after refitting it if --write.

DIRECTORY contains the labeled data sets (mmlu.parquet, ...) and traffic.jsonl.gz; see docs/presets.md.
The fit uses the `train` splits and the tests' model-labeled requests, and starts from equal weights.
"""

import tomllib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
import tomlkit
import typer
from scipy.optimize import LinearConstraint, minimize
from scipy.special import ndtr

from analytics.estimators.arrays import FloatArray
from analytics.evaluate.metrics import Ranking
from benchmarks.harness import read_requests
from benchmarks.quality import MODEL_PAIRS
from router import Router

PROJECT_ROOT = Path(__file__).parents[1]
PRESET_PATH = PROJECT_ROOT / "router/policy/presets/default.toml"
LABELED_REQUESTS_PATH = PROJECT_ROOT / "tests/router/presets/labelled.toml"

# The (weak, strong) models of the chat, coding and tool-call sets. They are small, so they are never fitted.
HELD_OUT_MODEL_PAIRS = {
    "koarena": ("gpt-4.1-nano-2025-04-14", "gpt-4.1-2025-04-14"),
    "swebench": ("deepseek-v4-pro", "claude-fable-5"),
    "bfcl": ("claude-3-haiku-20240307", "gpt-4o-2024-08-06"),
}

# Lower bounds on a weight's magnitude. Without them, the fit would zero any signal that the data sets never
# fire, or change its sign.
MIN_FEATURE_WEIGHT = 0.02
MIN_WORD_LIST_WEIGHT = 0.08
# A labeled request should score this far inside its boundaries, so that its paraphrases get the same tier.
BOUNDARY_MARGIN = 0.03
MARGIN_PENALTY = 60.0
# Slack in the constraints, for rounding the weights to three decimals.
ROUNDING_TOLERANCE = 0.002
INITIAL_WEIGHT = 0.12
RIDGE_PENALTY = 0.03


class Dataset(NamedTuple):
    prompts: list[str]
    quality: FloatArray  # shape (prompt count, 2): the weak model's quality, then the strong model's


def main(
    directory: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="The data directory.")],
    write: Annotated[bool, typer.Option(help="Fit the weights and write them to the preset.")] = False,
    split: Annotated[str, typer.Option(help="The split to evaluate on.")] = "test",
) -> None:
    if write:
        train_datasets = [read_dataset(directory, name, "train") for name in MODEL_PAIRS]
        write_weights(fit_weights(Router("default"), train_datasets))
    print_apgr(Router("default"), {name: read_dataset(directory, name, split) for name in MODEL_PAIRS})
    print()
    print_apgr(Router("default"), {name: read_dataset(directory, name) for name in HELD_OUT_MODEL_PAIRS})
    requests = read_requests(directory / "traffic.jsonl.gz")
    for preset in ("default", "structural", "intent", "dimensions"):
        print_tier_distribution(Router(preset), requests)


def read_dataset(directory: Path, name: str, split: str | None = None) -> Dataset:
    """Read the rows of `split`, or all rows if it is None."""
    filters = [("split", "=", split)] if split else None
    rows = pq.read_table(directory / f"{name}.parquet", filters=filters).to_pylist()
    models = (MODEL_PAIRS | HELD_OUT_MODEL_PAIRS)[name]
    qualities = [{outcome["model"]: outcome["quality"] for outcome in row["outcomes"]} for row in rows]
    quality = np.array([[by_model[model] for model in models] for by_model in qualities])
    return Dataset([row["prompt"] for row in rows], quality)


def fit_weights(router: Router, datasets: list[Dataset]) -> dict[str, float]:
    """Maximize the smoothed APGR, subject to every labeled request staying in its expected tiers."""
    training_sets = [
        (compute_activations(router, dataset.prompts), np.diff(dataset.quality).ravel())
        for dataset in datasets
    ]
    labeled_prompts, min_scores, max_scores = read_score_constraints(router)
    labeled_activations = compute_activations(router, labeled_prompts)

    def compute_loss(weights: FloatArray) -> float:
        scores = labeled_activations @ weights
        lower_violations = np.maximum(min_scores + BOUNDARY_MARGIN - scores, 0)
        upper_violations = np.maximum(scores + BOUNDARY_MARGIN - max_scores, 0)
        margin_loss = MARGIN_PENALTY * np.mean((lower_violations + upper_violations) ** 2)
        ridge_loss = RIDGE_PENALTY * np.sum((weights - INITIAL_WEIGHT) ** 2)
        apgrs = [compute_smoothed_apgr(activations @ weights, gains) for activations, gains in training_sets]
        return float(margin_loss + ridge_loss - np.mean(apgrs))

    rules = router.policy.signals
    min_weights = [
        MIN_WORD_LIST_WEIGHT if rule.has_word_list else MIN_FEATURE_WEIGHT for rule in rules.values()
    ]
    solution = minimize(
        compute_loss,
        np.full(len(rules), INITIAL_WEIGHT),
        bounds=[(min_weight, None) for min_weight in min_weights],
        constraints=LinearConstraint(
            labeled_activations, min_scores + ROUNDING_TOLERANCE, max_scores - ROUNDING_TOLERANCE
        ),
        tol=1e-9,
    )
    if not solution.success:
        raise SystemExit(f"No weights keep every labeled request in its expected tiers: {solution.message}")
    return {
        name: round(float(np.copysign(magnitude, rule.weight or 0)), 3)
        for (name, rule), magnitude in zip(rules.items(), solution.x, strict=True)
    }


def compute_activations(router: Router, prompts: Iterable[str]) -> FloatArray:
    """Return each signal's contribution at a weight of magnitude 1, with one row per prompt."""
    rules = router.policy.signals
    rows = []
    for prompt in prompts:
        contributions = {signal["name"]: signal["contribution"] for signal in router.route(prompt)["signals"]}
        rows.append([contributions.get(name, 0) / abs(rule.weight or 1) for name, rule in rules.items()])
    return np.array(rows)


def read_score_constraints(router: Router) -> tuple[list[str], FloatArray, FloatArray]:
    """Return the labeled prompts, with the minimum and maximum score that put each in an expected tier."""
    tier_edges = [-np.inf, *router.policy.boundaries, np.inf]
    get_rank = router.policy.tier_names.index
    rows = [
        (prompt, tier_edges[get_rank(group["tiers"][0])], tier_edges[get_rank(group["tiers"][-1]) + 1])
        for group in tomllib.loads(LABELED_REQUESTS_PATH.read_text(encoding="utf-8")).values()
        for prompt in group["prompts"]
    ]
    prompts, min_scores, max_scores = zip(*rows, strict=True)
    return list(prompts), np.array(min_scores), np.array(max_scores)


def compute_smoothed_apgr(scores: FloatArray, gains: FloatArray) -> float:
    """Return a differentiable APGR, which replaces each rank with the normal CDF of the z-score."""
    ranks = ndtr((scores - scores.mean()) / scores.std())
    return float(0.5 + (ranks - ranks.mean()) @ gains / gains.sum())


def compute_apgr(scores: FloatArray, dataset: Dataset) -> float:
    curve = Ranking(scores, dataset.quality, np.zeros_like(dataset.quality)).compute_curve()
    return curve.apgr if curve else np.nan


def write_weights(weights: dict[str, float]) -> None:
    """Update the preset's weights in place, preserving its comments and formatting."""
    document = tomlkit.parse(PRESET_PATH.read_text(encoding="utf-8"))
    for name, weight in weights.items():
        document["signals"][name]["weight"] = weight
    PRESET_PATH.write_text(tomlkit.dumps(document), encoding="utf-8")


def print_apgr(router: Router, datasets: dict[str, Dataset]) -> None:
    print(f"| APGR | {' | '.join(datasets)} | Mean |\n|---|{'---|' * len(datasets)}---|")
    scorers = {"`default`": lambda prompt: router.route(prompt)["score"], "Length alone": len}
    for label, score_prompt in scorers.items():
        apgrs = [
            compute_apgr(np.array([score_prompt(prompt) for prompt in dataset.prompts]), dataset)
            for dataset in datasets.values()
        ]
        print(f"| {label} | {' | '.join(f'{apgr:.3f}' for apgr in [*apgrs, np.mean(apgrs)])} |")


def print_tier_distribution(router: Router, requests: list[dict[str, Any]]) -> None:
    decisions = [router.route(request) for request in requests]
    counts = Counter(decision["tier"] for decision in decisions)
    shares = ", ".join(f"{tier} {counts[tier] / len(decisions):.1%}" for tier in router.policy.tier_names)
    cost = sum(decision["estimated_cost"] or 0 for decision in decisions)
    top_tier_cost = sum(decision["top_tier_cost"] or 0 for decision in decisions)
    saving = 1 - cost / top_tier_cost
    print(f"\n{router.policy.name}: {shares}; {saving:.1%} under the top tier's estimated cost")


if __name__ == "__main__":
    typer.run(main)
