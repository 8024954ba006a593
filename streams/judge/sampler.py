"""Samples served answers, adds their shadows, and publishes both for a rater. Serving never waits for it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from copy import replace

import structlog

from router.errors import TurnoutError
from router.events.attempt import AttemptOutcome
from router.events.codec import encode_json
from router.events.decision import Decision
from router.events.sample import Sample, SampleAnswer
from router.exploration import hash_to_unit_interval
from router.policy.schema import Policy
from router.policy.segments import SegmentTable
from router.policy.shadow import Shadow
from streams.execution.answers import Answer
from streams.execution.attempt_tracker import Target
from streams.execution.context import ExecutionContext
from streams.judge.budget import DailyBudget, SpendState
from streams.judge.candidates import can_shadow, draw_candidates, include_suspended_models
from streams.judge.grading import Grader
from streams.judge.publisher import KafkaPublisher, Publisher
from streams.judge.samples import build_sample_answer, encode_sample, fit_request
from streams.judge.shadows import estimate_shadow_cost, fetch_shadows
from streams.logs import format_error_location
from streams.metrics import Metrics
from streams.policies.controls import Controls
from streams.providers.client import ProviderClient
from streams.settings import Settings
from streams.state.spend import Purpose

MAX_PENDING_SAMPLES = 1024
MAX_PENDING_BYTES = 32 * 2**20
MAX_SHADOWED_REQUESTS = 32  # at one time, in each process
# With shadows, the rest of the judge's budget is kept for those that are paid for and not yet graded.
_JUDGE_BUDGET_SHARE = 0.9
_SHUTDOWN_TIMEOUT_S = 3

log = structlog.get_logger()


class Sampler:
    """An `AnswerSampler`. `client` must not be the one that serves, whose slots and circuits it would use."""

    def __init__(
        self,
        client: ProviderClient,
        state: SpendState,
        publisher: Publisher,
        metrics: Metrics,
        get_controls: Callable[[str], Controls],
    ) -> None:
        self._client = client
        self._state = state
        self._publisher = publisher
        self._metrics = metrics
        self._get_controls = get_controls
        self._budget = DailyBudget(state, Purpose.SHADOW, MAX_SHADOWED_REQUESTS)
        self._pending_bytes = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_failing = False

    def is_selected(self, decision: Decision, policy: Policy) -> bool:
        if policy.judge is None and policy.shadow is None:
            return False
        return _compute_draw(decision) < max(self._compute_rates(decision, policy))

    def add_answer(self, context: ExecutionContext, target: Target, answer: Answer) -> None:
        """Process the answer to a selected decision in the background, or drop it if too many are pending."""
        try:
            served = build_sample_answer(target, answer)
            size = len(encode_json(context.body)) + len(served["text"])
        except Exception as error:  # the answer must still be served
            self._record_failure(error)
            return
        if len(self._tasks) >= MAX_PENDING_SAMPLES or self._pending_bytes + size > MAX_PENDING_BYTES:
            self._metrics.samples["overloaded"] += 1
            return
        self._pending_bytes += size
        self._metrics.pending_samples += 1
        task = asyncio.create_task(self._process_answer(context, target, served, size))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def wait_until_idle(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def aclose(self) -> None:
        """Let pending samples finish, then cancel their calls, and then the publication of those costs."""
        while self._tasks:
            await asyncio.wait(self._tasks, timeout=_SHUTDOWN_TIMEOUT_S)
            for task in self._tasks:
                task.cancel()

    def _compute_rates(self, decision: Decision, policy: Policy) -> tuple[float, float]:
        """Return the judge's rate and the shadows'. A canary is graded at the full rate, on both versions."""
        scale = self._get_controls(decision["tenant"]).get_rate_scale(decision["policy"])
        judge_scale = 1 if decision.get("canary") else scale
        return (
            policy.judge.rate * judge_scale if policy.judge else 0,
            policy.shadow.rate * scale if policy.shadow else 0,
        )

    async def _process_answer(
        self, context: ExecutionContext, target: Target, served: SampleAnswer, size: int
    ) -> None:
        try:
            self._metrics.samples[await self._publish_sample(context, target, served)] += 1
        except Exception as error:
            self._record_failure(error)
        finally:
            self._pending_bytes -= size
            self._metrics.pending_samples -= 1

    def _record_failure(self, error: Exception) -> None:
        """Log only the first of consecutive failures."""
        self._metrics.samples["failed"] += 1
        if not self._is_failing:
            cause = str(error) if isinstance(error, TurnoutError) else format_error_location(error)
            log.warning("sampling_failed", cause=cause)
        self._is_failing = True

    async def _publish_sample(self, context: ExecutionContext, target: Target, served: SampleAnswer) -> str:
        """Return the `result` label of `turnout_samples_total`."""
        decision = context.decision
        policy = context.router.policy
        if skip_reason := self._find_skip_reason(context, target):
            return skip_reason
        judge_rate, shadow_rate = self._compute_rates(decision, policy)
        draw = _compute_draw(decision)
        if not can_shadow(decision, context.body):
            shadow_rate = 0
        if draw >= max(judge_rate, shadow_rate):
            return "ineligible"
        max_bytes = await self._publisher.fetch_max_sample_bytes()
        sample = fit_request(_build_sample(decision, target, served, max(judge_rate, shadow_rate)), max_bytes)
        if sample is None:
            return "ineligible"
        result = "published"
        if policy.shadow and draw < shadow_rate:
            result = await self._add_shadows(sample, context, policy.shadow)
            if result != "shadowed":
                if draw >= judge_rate:
                    return result
                result = "published"
                sample["sample_rate"] = judge_rate
        await self._publisher.publish_sample(decision["decision_id"], encode_sample(sample, max_bytes))
        self._is_failing = False
        return result

    def _find_skip_reason(self, context: ExecutionContext, target: Target) -> str | None:
        """Return why the policy's judge would not grade this request, so that no shadow is wasted."""
        decision = context.decision
        policy = context.router.policy
        if (judge := policy.judge) is None:
            return None
        budget_usd = judge.daily_usd * (_JUDGE_BUDGET_SHARE if policy.shadow else 1)
        if self._state.get_daily_spend(decision["tenant"], Purpose.JUDGE) >= budget_usd:
            return "over_budget"
        grader = Grader(judge, context.router, self._client)
        can_grade = grader.can_grade(target.api, target.body, decision.get("workload"))
        return None if can_grade and not self._state.is_disabled(grader.model) else "ineligible"

    async def _add_shadows(self, sample: Sample, context: ExecutionContext, shadow: Shadow) -> str:
        """Append shadows to the answers of `sample`. Return `shadowed`, or the reason that none was made."""
        decision = context.decision
        tenant = decision["tenant"]
        workload = decision.get("workload")
        controls = self._get_controls(tenant)
        weights = controls.get_shadow_weights(decision["policy"], workload) or SegmentTable(
            context.router.policy, "exploration_weights"
        ).get_value(tenant, workload)
        served_models = (decision["model"], sample["answers"][0]["model"])

        def is_allowed(model: str) -> bool:
            return model not in served_models and context.can_call(model) and self._client.is_available(model)

        rerouted = include_suspended_models(decision, context.router)
        if not (models := draw_candidates(rerouted, weights, shadow.candidates, is_allowed)):
            return "ineligible"
        expected_usd = estimate_shadow_cost(context, models)
        async with self._budget.admit_call(
            tenant, shadow.daily_usd, expected_usd, context.router
        ) as is_admitted:
            if not is_admitted:
                return "over_budget"
            outcomes: list[AttemptOutcome] = []
            try:
                sample["answers"] += await fetch_shadows(
                    replace(context, decision=rerouted),
                    list(filter(is_allowed, models)),  # a model can be disabled during the wait
                    self._client,
                    outcomes.append,
                )
            finally:
                for outcome in outcomes:
                    self._state.add_outcome(outcome)
                await self._publisher.publish_outcomes(outcomes)
        return "shadowed" if len(sample["answers"]) > 1 else "failed"


@asynccontextmanager
async def open_sampler(
    settings: Settings,
    serving_client: ProviderClient,
    state: SpendState,
    metrics: Metrics,
    get_controls: Callable[[str], Controls],
) -> AsyncIterator[Sampler]:
    """Yield a sampler with its own provider client and Kafka producer, which connect on first use."""
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(ProviderClient(serving_client.providers))
        publisher = await stack.enter_async_context(aclosing(KafkaPublisher(settings)))
        yield await stack.enter_async_context(
            aclosing(Sampler(client, state, publisher, metrics, get_controls))
        )


def _compute_draw(decision: Decision) -> float:
    """The judge and the shadows share this number, so the smaller sample is part of the larger."""
    return hash_to_unit_interval("sample", decision["tenant"], decision["decision_id"])


def _build_sample(decision: Decision, target: Target, served: SampleAnswer, sample_rate: float) -> Sample:
    return {
        "decision_id": decision["decision_id"],
        "ts": decision["ts"],
        "tenant": decision["tenant"],
        "workload": decision.get("workload"),
        "policy": decision["policy"],
        "prices": decision.get("prices"),
        "sample_rate": sample_rate,
        "api": target.api,
        "request": target.body,
        "answers": [served],
    }
