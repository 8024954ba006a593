"""Makes shadow calls, whose answers no caller sees."""

import asyncio
from collections.abc import Sequence
from copy import replace

from router.events.sample import SampleAnswer
from streams.execution.answers import read_answers
from streams.execution.attempt_tracker import AttemptTracker, ReportOutcome
from streams.execution.context import ExecutionContext
from streams.judge.samples import build_sample_answer
from streams.providers.client import ProviderClient


def estimate_shadow_cost(context: ExecutionContext, models: Sequence[str]) -> float:
    usage = context.requirements.usage
    return sum(context.list_routes(model)[0].compute_cost(usage) for model in models)


async def fetch_shadows(
    context: ExecutionContext, models: Sequence[str], client: ProviderClient, report_outcome: ReportOutcome
) -> list[SampleAnswer]:
    """Call `models` concurrently, without fallbacks or checks, and return the answers received."""
    # A shadow is bound by neither the caller's deadline nor its session's spend limit.
    decision = context.decision.copy()
    decision["deadline"] = None
    decision["session_id"] = None
    async with asyncio.TaskGroup() as group:
        tasks = [
            group.create_task(
                _fetch_shadow(
                    replace(
                        context,
                        decision=decision,
                        tracker=AttemptTracker(decision, report_outcome),
                        client=client,
                    ),
                    model,
                )
            )
            for model in models
        ]
    return [answer for task in tasks if (answer := task.result())]


async def _fetch_shadow(context: ExecutionContext, model: str) -> SampleAnswer | None:
    target = context.build_target(context.list_routes(model)[0])
    target.outcome_fields["shadow"] = True
    if target.api == "responses":  # which stores a response by default
        target.body["store"] = False
    with context.start_attempt(target) as attempt:
        payload = await attempt.call.fetch_response()
    return None if attempt.error else build_sample_answer(target, read_answers(target.api, payload)[0])
