"""Plans a tenant's next rollout step. It has no I/O and no clock: the evidence and the time are arguments."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import datetime, timedelta
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from analytics.estimators.sequential import Experiment
from router.events.rollout_step import RolloutAction, RolloutStep
from router.policy.schema import Policy
from streams.policies.controls import Controls
from streams.policies.step_records import CanaryPlan, Incident, Metric, RolloutState, StepEntry
from streams.rollout.degradations import RELAPSE_PERIOD, Degradation
from streams.rollout.learning import LearningResult
from streams.rollout.target import Target
from streams.rollout.watch import Verdict, evaluate_canary

_MAX_DOUBLING_COUNT = 4  # of a repeated cooldown or suspension
# A rolled-back version waits this many cooldowns. It may have met an outage, and still be the best.
_REJECTION_FACTOR = 7
_MAX_REMEMBERED_VERSIONS = 20
_SLOW_CANARY_FRACTION = 0.25  # of `timeout_s`


class Evidence(Protocol):
    def read_experiments(self, target: Target, plan: CanaryPlan) -> Mapping[Metric, Experiment]: ...

    def find_degradations(
        self, target: Target, models: Sequence[str], now: datetime
    ) -> list[Degradation]: ...


class Step(NamedTuple):
    entry: StepEntry
    policy: Policy | None  # the one that it releases


class Wait(NamedTuple):
    """No step is due."""

    reason: str
    evidence: dict[str, Any]
    is_learning_due: bool = False


def plan_step(target: Target, evidence: Evidence, now: datetime) -> Step | Wait:
    """Return the step that is due. For `Wait.is_learning_due`, call `plan_learning_step`."""
    planner = _Planner(target, now)
    if step := planner.record_manual_override() or planner.end_outdated_canary() or planner.resume_model():
        return step
    plan = target.state.canary
    verdict = plan and evaluate_canary(evidence.read_experiments(target, plan), plan, target.rollout, now)
    # Harm comes before a degradation, which ends the canary without a cooldown or a rejection.
    if not (verdict and verdict.action == "rollback") and (step := planner.handle_degradation(evidence)):
        return step
    return planner.apply_verdict(plan, verdict) if plan and verdict else planner.check_schedule()


def plan_learning_step(target: Target, result: LearningResult, now: datetime) -> Step:
    """Start a canary of the proposed policy, or record why not."""
    planner = _Planner(target, now)
    state = _update(target.state, learned_at=now)
    proposal = result.proposal
    rejected_versions = (version for version, until in state.rejected_until.items() if now < until)
    if not proposal or proposal.policy.version in (target.stable.version, *rejected_versions):
        reason = f"{proposal.policy.version} is live or was rolled back." if proposal else result.reason
        state = _update(state, controls=_update(state.controls, sampling=result.sampling))
        return planner.build_step("hold", reason, state, evidence=result.evidence)
    assert result.rater
    plan = CanaryPlan(
        stable=target.stable.version,
        candidate=proposal.policy.version,
        rater=result.rater,
        predicted_quality_loss=proposal.predicted_quality_loss,
        predicted_cost_ratio=proposal.predicted_cost_ratio,
        baselines=proposal.baselines,
        started_at=now,
        percent=target.rollout.percents[0],
        stage_started_at=now,
        previous_ended_at=state.canary_ended_at,
    )
    sampling = result.sampling and _update(result.sampling, candidate=plan.candidate)
    state = _update(
        state,
        canary=plan,
        controls=_update(state.controls, sampling=sampling),
        released_versions=(*state.released_versions, plan.candidate)[-_MAX_REMEMBERED_VERSIONS:],
    )
    return planner.build_step("start", result.reason, state, proposal.policy, result.evidence)


class _Planner:
    def __init__(self, target: Target, now: datetime) -> None:
        self._target = target
        self._state = target.state
        self._rollout = target.rollout
        self._now = now

    def record_manual_override(self) -> Step | None:
        """Record that an operator's publish or rollback has ended the canary and the suspensions."""
        target = self._target
        state = self._state
        has_effect = state.canary or state.controls.suspended_until or target.reverted_version
        if not (target.is_overridden and has_effect):
            return None
        incidents = tuple(_update(item, until=min(item.until, self._now)) for item in state.incidents)
        learned_at = state.learned_at or self._now  # an earlier degradation no longer makes a run due at once
        state = _update(state, canary=None, controls=Controls(), incidents=incidents, learned_at=learned_at)
        if version := target.reverted_version:
            return self.build_step(
                "yield", f"An operator rolled back {version}.", self._reject(state, version)
            )
        return self.build_step("yield", "An operator changed the tenant's releases.", state)

    def end_outdated_canary(self) -> Step | None:
        target = self._target
        if not (plan := self._state.canary):
            return None
        if plan.stable != target.stable.version:
            reason = f"The stable policy is no longer {plan.stable}, from which the canary was learned."
        elif not target.candidate or target.candidate.version != plan.candidate:
            reason = "The workers reject the canary's policy."
        else:
            return None
        return self.build_step("rollback", reason, self._end_canary(self._state))

    def resume_model(self) -> Step | None:
        controls = self._state.controls
        for model, until in controls.suspended_until.items():
            if until <= self._now or not self._target.stable.rollout:
                remaining = {name: time for name, time in controls.suspended_until.items() if name != model}
                state = _update(self._state, controls=Controls(suspended_until=remaining))
                return self.build_step("resume", f"The suspension of {model} has ended.", state, model=model)
        return None

    def handle_degradation(self, evidence: Evidence) -> Step | None:
        """Suspend a degraded model if another can replace it, and make the optimizer run at once.

        Both arms of a canary may use the model, so its test would not notice. The canary ends, because the
        estimates behind it no longer hold.
        """
        policies = filter(None, (self._target.stable, self._target.candidate))
        models = {model for policy in policies for tier in policy.tiers for model in tier.models}
        suspended_until = self._state.controls.suspended_until
        for found in evidence.find_degradations(
            self._target, sorted(models - suspended_until.keys()), self._now
        ):
            is_suspended = found.has_replacement and self._rollout.suspension_s > 0
            if not is_suspended and found.measure == "errors":
                continue  # a new policy would not help; the executor's fallbacks and breakers remain
            incident = self._build_incident(found, is_suspended=is_suspended)
            others = (item for item in self._state.incidents if not found.is_covered_by(item))
            if is_suspended:
                suspended_until = suspended_until | {found.model: incident.until}
            state = _update(
                self._end_canary(self._state),
                controls=Controls(suspended_until=suspended_until),
                incidents=(*others, incident),
                learned_at=None,
                paused_until=None,
            )
            reason = f"{found.model}: {found.measure} went from {found.previous:.3f} to {found.current:.3f}."
            action: RolloutAction = (
                "suspend" if is_suspended else "rollback" if self._state.canary else "hold"
            )
            details = to_jsonable_python(asdict(found) | {"until": incident.until if is_suspended else None})
            return self.build_step(action, reason, state, evidence=details, model=found.model)
        return None

    def apply_verdict(self, plan: CanaryPlan, verdict: Verdict) -> Step | Wait:
        policy = self._target.candidate
        match verdict.action:
            case "wait":
                return self._restore_sampling(plan, verdict) or Wait(verdict.reason, verdict.evidence)
            case "widen":
                percent = min(percent for percent in self._rollout.percents if percent > plan.percent)
                state = _update(
                    self._state, canary=_update(plan, percent=percent, stage_started_at=self._now)
                )
            case "promote":
                state = _update(self._state, canary=None, rollback_count=0)
            case "rollback":
                state = self._reject(_update(self._state, canary=None), plan.candidate)
                policy = None
        return self.build_step(verdict.action, verdict.reason, state, policy, verdict.evidence)

    def check_schedule(self) -> Wait:
        state = self._state
        if self._target.candidate:
            return Wait("An operator's canary is live.", {})
        published_at = self._target.published_at
        is_republished = published_at and state.paused_at and published_at > state.paused_at
        if state.paused_until and self._now < state.paused_until and not is_republished:
            return Wait(f"Cooling down until {state.paused_until.isoformat(timespec='seconds')}.", {})
        # An operator's release serves for one interval before anything is tried in its place.
        has_new_incident = state.incidents and not state.learned_at and not self._target.is_overridden
        last_time = max(filter(None, (state.learned_at, published_at)), default=None)
        if last_time and not has_new_incident:
            due_time = last_time + timedelta(seconds=self._rollout.interval_s)
            if self._now < due_time:
                return Wait(f"The next run is due at {due_time.isoformat(timespec='seconds')}.", {})
        return Wait("A run is due.", {}, is_learning_due=self._target.stable.rollout is not None)

    def build_step(
        self,
        action: RolloutAction,
        reason: str,
        state: RolloutState,
        policy: Policy | None = None,
        evidence: dict[str, Any] | None = None,
        model: str | None = None,
    ) -> Step:
        target = self._target
        plan = state.canary or self._state.canary
        step = RolloutStep(
            step_id=uuid.uuid4().hex,
            ts=self._now,
            tenant=target.tenant,
            action=action,
            stable=target.stable.version,
            candidate=plan.candidate if plan else target.reverted_version,
            percent=state.canary.percent if state.canary else None,
            model=model,
            reason=reason,
            evidence=evidence or {},
        )
        history_start = self._now - timedelta(seconds=self._rollout.history_s)
        incidents = tuple(item for item in state.incidents if item.until >= history_start)
        state = _update(state, incidents=incidents)
        if plan and not state.canary:
            state = _update(state, canary_ended_at=self._now)
        return Step(
            StepEntry(step=step, state=state, sequence=target.sequence + 1, after=target.head), policy
        )

    def _restore_sampling(self, plan: CanaryPlan, verdict: Verdict) -> Step | None:
        """Sample at the full rate for a slow canary, which would otherwise time out for lack of ratings."""
        controls = self._state.controls
        is_slow = (
            self._now - plan.started_at
        ).total_seconds() >= _SLOW_CANARY_FRACTION * self._rollout.timeout_s
        if not (is_slow and controls.sampling and controls.sampling.rate_scale < 1):
            return None
        controls = _update(controls, sampling=_update(controls.sampling, rate_scale=1.0))
        reason = f"{verdict.reason} Sampling returns to its full rate."
        return self.build_step(
            "hold", reason, _update(self._state, controls=controls), None, verdict.evidence
        )

    def _end_canary(self, state: RolloutState) -> RolloutState:
        """End any canary without rejecting its policy."""
        ended_version = state.canary.candidate if state.canary else None
        versions = tuple(version for version in state.released_versions if version != ended_version)
        return _update(state, canary=None, released_versions=versions)

    def _reject(self, state: RolloutState, version: str) -> RolloutState:
        cooldown = _double_duration(self._rollout.cooldown_s, state.rollback_count)
        rejected_until = {name: until for name, until in state.rejected_until.items() if self._now < until}
        return _update(
            state,
            paused_at=self._now,
            paused_until=self._now + cooldown,
            rollback_count=state.rollback_count + 1,
            rejected_until=rejected_until | {version: self._now + _REJECTION_FACTOR * cooldown},
            released_versions=tuple(other for other in state.released_versions if other != version),
        )

    def _build_incident(self, found: Degradation, *, is_suspended: bool) -> Incident:
        previous = next(filter(found.is_covered_by, self._state.incidents), None)
        count = previous.suspension_count if previous and self._now - previous.until < RELAPSE_PERIOD else 0
        if not is_suspended:  # the new level becomes the baseline
            since = self._now - timedelta(seconds=self._rollout.history_s)
            return Incident(model=found.model, metric=found.measure, since=since, until=self._now)
        return Incident(
            model=found.model,
            metric=found.measure,
            since=min(found.since, previous.since) if previous and count else found.since,
            until=self._now + _double_duration(self._rollout.suspension_s, count),
            suspension_count=count + 1,
        )


def _double_duration(duration_s: float, doubling_count: int) -> timedelta:
    return timedelta(seconds=duration_s * 2 ** min(doubling_count, _MAX_DOUBLING_COUNT))


def _update[Model: BaseModel](model: Model, **changes: Any) -> Model:
    return model.model_copy(update=changes)
