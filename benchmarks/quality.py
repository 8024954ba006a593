"""python -m benchmarks.quality DIRECTORY: the routing quality tables of docs/learning.md.

DIRECTORY contains labeled data sets as NAME.parquet. Policies are trained on the `train` split and evaluated
on the `test` split.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import mean
from typing import Annotated, NamedTuple

import numpy as np
import typer

from analytics.charts import render_svg_document
from analytics.datasets.labeled import LabeledPrompt, build_request, read_labeled_prompts
from analytics.evaluate.comparison import compare_policies, measure_ranking
from analytics.evaluate.render import build_cost_chart, format_estimate
from analytics.evaluate.runner import EvaluationRun
from analytics.optimize.job import build_labeled_examples, learn_policy, load_store_examples
from analytics.optimize.objective import Objective
from analytics.scope import Scope
from analytics.store.batches import DecisionBatch, OutcomeBatch
from analytics.store.reader import connect
from analytics.store.writer import Store
from benchmarks.bench_router import load_litellm_classifier
from router import Router
from router.events.codec import encode_json
from router.events.request import Request
from router.policy.loading import load_policy, revise
from router.policy.schema import Policy

# (input, output) prices in USD per million tokens, by model, from the lowest tier to the highest.
type Prices = dict[str, tuple[float, float]]

# The (weak, strong) models of each data set.
MODEL_PAIRS = {
    "mmlu": ("mixtral-8x7b-instruct", "gpt-4-1106-preview"),
    "gsm8k": ("mixtral-8x7b-instruct", "gpt-4-1106-preview"),
    "mmlupro": ("llama-3.1-8b-instruct", "gemini-1.5-pro-002"),
    "llmrouter": ("mistral-7b-instruct-v0.3", "llama-3.1-nemotron-51b-instruct"),
}
# Approximate prices suffice, because costs are learned from the data set.
MMLU_PRO_PRICES: Prices = {
    "gemini-1.5-flash-002": (0.075, 0.3),
    "llama-3.1-8b-instruct": (0.18, 0.18),
    "mixtral-8x7b-instruct": (0.6, 0.6),
    "llama-3.1-70b-instruct": (0.88, 0.88),
    "gemini-1.5-pro-002": (1.25, 5),
    "jamba-1.5-large": (2, 8),
}
# In this data set, the cheaper model also has the higher quality.
ROUTER_ARENA_PRICES: Prices = {"gemini-2.0-flash-001": (0.1, 0.4), "claude-3-haiku-20240307": (0.25, 1.25)}
EXPLORATION_RATE = 0.2


class ApgrCell(NamedTuple):
    text: str
    value: float


def main(
    directory: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    log_count: Annotated[
        int, typer.Option("--logs", min=1, help="Logs to simulate; each explores different requests.")
    ] = 5,
    chart_path: Annotated[
        Path | None, typer.Option("--chart", help="Plot the six-model evaluation, as SVG.")
    ] = None,
) -> None:
    columns = [
        _measure_apgr(str(directory / f"{name}.parquet"), weak_model, strong_model, log_count)
        for name, (weak_model, strong_model) in MODEL_PAIRS.items()
    ]
    print(f"| APGR | {' | '.join(MODEL_PAIRS)} | Mean |\n|---|{'---|' * (len(MODEL_PAIRS) + 1)}")
    for router_name in columns[0]:
        texts, values = zip(*(column[router_name] for column in columns), strict=True)
        print(f"| {router_name} | {' | '.join(texts)} | {mean(values):.3f} |")
    mmlu_pro_run = _print_cost_table(directory / "mmlupro.parquet", MMLU_PRO_PRICES)
    _print_cost_table(directory / "routerarena.parquet", ROUTER_ARENA_PRICES)
    if chart_path:
        # The oracle's curve would compress the y axis for the other curves.
        chart = build_cost_chart(mmlu_pro_run, "MMLU-Pro, six models", show_oracle=False)
        chart_path.write_text(render_svg_document(chart), encoding="utf-8")


def build_tier_per_model_policy(prices: Prices) -> Policy:
    """Return `default` with one tier per model. Every boundary is the start of its `complex` tier."""
    default_policy = load_policy("default")
    return revise(
        default_policy,
        tiers=[{"name": model, "models": [model]} for model in prices],
        boundaries=[default_policy.boundaries[1]] * (len(prices) - 1),
        models={
            model: {"input_price": input_price, "output_price": output_price, "context_window": 128_000}
            for model, (input_price, output_price) in prices.items()
        },
    )


def write_simulated_log(
    store: Store, router: Router, traffic: Iterable[tuple[Request, LabeledPrompt]], *, store_prompts: bool
) -> None:
    """Route `traffic`, and store each decision with only the selected model's label as its outcome."""
    decisions = DecisionBatch(store_prompts=store_prompts)
    outcomes = OutcomeBatch()
    for index, (request, row) in enumerate(traffic):
        decision = router.make_decision(request)
        label = next(label for label in row["outcomes"] if label["model"] == decision["model"])
        decisions.add_event(encode_json(decision))
        outcomes.add_event(encode_json({"decision_id": decision["decision_id"], **label}), 0, index)
    store.write_batch(decisions)
    store.write_batch(outcomes)


def _measure_apgr(path: str, weak_model: str, strong_model: str, log_count: int) -> dict[str, ApgrCell]:
    """Return the APGR of each router on the data set at `path`."""
    train_rows = list(read_labeled_prompts(path, "train"))
    test_rows = list(read_labeled_prompts(path, "test"))
    rule_policy = build_tier_per_model_policy({weak_model: (1, 1), strong_model: (10, 10)})

    def compute_scores(policy: Policy) -> np.ndarray:
        policy_run = EvaluationRun(test_rows, {"policy": policy}, weak_model, strong_model)
        return policy_run.routing_results["policy"].scores

    run = EvaluationRun(test_rows, {}, weak_model, strong_model)
    scores_by_router = {"Prompt length": np.array([float(len(prompt)) for prompt in run.prompts])}
    if classify := load_litellm_classifier():
        litellm_scores = [classify(prompt)[1] for prompt in run.prompts]
        scores_by_router["LiteLLM's complexity router"] = np.array(litellm_scores)
    scores_by_router["`default`"] = compute_scores(rule_policy)
    for variant, use_text in (("with", True), ("without", False)):
        learned_policy = _learn_from_labels(train_rows, rule_policy, use_text=use_text)
        scores_by_router[f"Learned from all outcomes, {variant} text"] = compute_scores(learned_policy)

    cells = {}
    for name, scores in scores_by_router.items():
        apgr = measure_ranking(name, run.build_ranking(scores), len(scores)).apgr
        cells[name] = ApgrCell(format_estimate(apgr), apgr.value)
    for variant, store_prompts in (("with", True), ("without", False)):
        policies = (
            _learn_from_store(train_rows, rule_policy, f"tenant-{index}", store_prompts=store_prompts)
            for index in range(log_count)
        )
        apgrs = [run.build_ranking(compute_scores(policy)).compute_curve().apgr for policy in policies]
        text = f"{mean(apgrs):.3f} [{min(apgrs):.3f}–{max(apgrs):.3f}]"
        cells[f"Learned from a store, {variant} prompts"] = ApgrCell(text, mean(apgrs))
    return cells


def _print_cost_table(path: Path, prices: Prices) -> EvaluationRun:
    """Print the test quality and cost of a policy learned with the default objective, and return the run."""
    rule_policy = build_tier_per_model_policy(prices)
    train_rows = list(read_labeled_prompts(str(path), "train"))
    policies = {"learned": _learn_from_labels(train_rows, rule_policy, use_text=True), "default": rule_policy}
    run = EvaluationRun(read_labeled_prompts(str(path), "test"), policies, None, None)
    print(f"\n| {path.stem} | Quality | USD per 1,000 | Against the random baseline |\n|---|---|---|---|")
    for metrics in compare_policies(run).served:
        cost = format_estimate(metrics.cost_per_request, lambda cost_usd: f"{1000 * cost_usd:.3f}")
        cost_ratio = format_estimate(metrics.against_blind_mix, "{:.2f}".format)
        print(f"| {metrics.name} | {format_estimate(metrics.quality)} | {cost} | {cost_ratio} |")
    return run


def _learn_from_labels(rows: list[LabeledPrompt], policy: Policy, *, use_text: bool) -> Policy:
    return learn_policy(build_labeled_examples(rows, policy, use_text=use_text), policy, Objective()).policy


def _learn_from_store(
    rows: list[LabeledPrompt], policy: Policy, tenant: str, *, store_prompts: bool
) -> Policy:
    """Learn from a simulated log of `rows`. `tenant` determines which requests are explored."""
    router = Router(revise(policy, exploration=EXPLORATION_RATE))
    traffic = ((build_request(row, index) | {"tenant": tenant}, row) for index, row in enumerate(rows))
    with tempfile.TemporaryDirectory() as directory:
        write_simulated_log(Store(Path(directory)), router, traffic, store_prompts=store_prompts)
        with connect(directory) as connection:
            examples = load_store_examples(connection, router.policy, Scope())
    return learn_policy(examples, router.policy, Objective()).policy


if __name__ == "__main__":
    typer.run(main)
