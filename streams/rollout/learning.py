"""Runs the optimizer for one tenant. Its arguments and result can be sent to another process."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from analytics.optimize.council.job import CouncilResult, rebuild_council_memory
from analytics.optimize.job import learn_policy, load_store_examples, tune_policy
from analytics.optimize.objective import Objective
from analytics.optimize.result import OptimizationResult
from analytics.store.reader import connect
from router.errors import TurnoutError
from router.policy.schema import Policy
from router.pricing.table import SharedPrices, build_price_table
from streams.policies.controls import Sampling
from streams.policies.step_records import Baseline, Metric
from streams.rollout.sessions import read_baselines, select_rater
from streams.rollout.target import Target

_EVIDENCE_KEYS = {"status", "goal", "rated", "ratings_needed", "quality_changes"}
_ESTIMATE_KEYS = {"quality", "relative_quality", "cost_per_request", "goal_probability"}


@dataclass(frozen=True)
class Proposal:
    policy: Policy
    predicted_quality_loss: float
    predicted_cost_ratio: float
    baselines: dict[Metric, Baseline]


@dataclass(frozen=True)
class LearningResult:
    reason: str
    rater: str | None = None
    proposal: Proposal | None = None
    sampling: Sampling | None = None
    evidence: dict[str, Any] = field(default_factory=dict)


def run_optimizer(
    store_directory: Path, target: Target, shared_prices: SharedPrices, now: datetime
) -> LearningResult:
    """Return the result, which has no `proposal` unless the optimizer accepted a new policy."""
    rollout = target.rollout
    policy = target.stable
    scope = target.get_scope(now)
    prices = build_price_table(shared_prices)
    rater = None
    try:
        with connect(store_directory) as db:
            rater = select_rater(db, scope, policy)
            baselines = read_baselines(db, scope, rater, now)
            if policy.council:
                return _propose_council(rebuild_council_memory(db, policy, scope, prices), rater, baselines)
            examples = load_store_examples(
                db,
                policy,
                scope,
                use_text=rollout.job == "learn",
                prices=prices,
                is_rating_random=rollout.random_ratings,
                rater=rater,
            )
        run_job = learn_policy if rollout.job == "learn" else tune_policy
        result = run_job(examples, policy, Objective(None, rollout.keep_quality, rollout.max_cost))
    except TurnoutError as error:
        return LearningResult(f"No estimate: {error}", rater)
    included = dict.fromkeys(_EVIDENCE_KEYS, True) | dict.fromkeys(("current", "proposed"), _ESTIMATE_KEYS)
    sampling = _build_sampling(result, policy)
    return LearningResult(
        result.reason,
        rater,
        _build_proposal(result, baselines) if result.status == "changed" else None,
        sampling,
        {
            "rater": rater,
            "rate_scale": sampling.rate_scale,
            **result.model_dump(mode="json", include=included),
        },
    )


def _propose_council(result: CouncilResult, rater: str, baselines: dict[Metric, Baseline]) -> LearningResult:
    """A council's job predicts no quality, so its canary may lose only `quality_tolerance`."""
    cost_ratio = result.proposed.cost / result.current.cost if result.current.cost else 1
    evidence = {"rater": rater, **result.model_dump(mode="json", include={"current", "proposed"})}
    proposal = Proposal(result.policy, 0, cost_ratio, baselines)
    return LearningResult("The council's rules were rebuilt.", rater, proposal, evidence=evidence)


def _build_proposal(result: OptimizationResult, baselines: dict[Metric, Baseline]) -> Proposal:
    assert result.confirmation
    current_cost = result.current.cost_per_request
    return Proposal(
        result.policy,
        predicted_quality_loss=max(-result.confirmation.quality_change, 0),
        predicted_cost_ratio=result.proposed.cost_per_request / current_cost if current_cost else 1,
        baselines=baselines,
    )


def _build_sampling(result: OptimizationResult, policy: Policy) -> Sampling:
    weights = result.shadow_weights
    return Sampling(
        policy=policy.version,
        rate_scale=result.sampling_scale,
        shadow_weights=weights.get(None, {}),
        shadow_weights_by_workload={name: table for name, table in weights.items() if name is not None},
    )
