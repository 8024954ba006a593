"""Runs a trial: plan it, print its cost, make its calls, and write its labeled set and policy."""

import asyncio
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from analytics.audit.calls import LoggedCall
from analytics.audit.database import CallDatabase
from analytics.audit.notes import format_requests
from analytics.output import escape_unprintable, format_dollars, show_progress
from router.errors import TurnoutError
from router.policy.judge import Judge
from router.policy.loading import revise, save_policy
from router.policy.schema import Policy
from router.router import Router
from streams.execution.executor import Executor
from streams.judge.grading import Grader
from streams.providers.client import ProviderClient
from streams.providers.config import Providers, load_providers
from streams.trial.aliases import price_aliases
from streams.trial.conclusion import learn_first_policy
from streams.trial.journal import Journal, open_journal, read_journal
from streams.trial.labels import get_grades, write_labeled_set
from streams.trial.models import build_baseline_policy, select_candidates, select_logged_models
from streams.trial.options import TrialOptions
from streams.trial.planning import PlannedRequest, Planner
from streams.trial.result import TrialResult
from streams.trial.runner import CAP_REACHED, TrialRunner, compute_expected_cost
from streams.trial.sampling import SampledCall, draw_sample, list_logged_models, list_strata

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _RetiredModelsError(Exception):
    """The providers do not have the logged models in `args`."""


def run_trial(
    calls: Iterable[LoggedCall], database: CallDatabase, router: Router, options: TrialOptions
) -> TrialResult:
    """`calls` must be the sequence that filled `database`. Raises `TurnoutError` if the trial stops early.

    If a logged model is retired, the trial is planned again without it, and resumes from its journal.
    """
    judge = _select_judge(options.judge, router)
    providers = load_providers(options.providers_path)
    if not (names := list_logged_models(database)):
        raise TurnoutError(
            "--trial: expected calls with a complete prompt and a priced model that reads it, got none; "
            "the notes of `turnout audit` without --trial say what is missing"
        )
    logged_models = select_logged_models(names, providers)
    candidates = select_candidates(options.candidates, router, providers)
    alias_tables, unpriced_names = price_aliases(database, router.routes)
    providers.check_models([judge.model])
    retired_models: list[str] = []
    while True:
        models = [model for model in (*candidates, *logged_models) if model not in retired_models]
        sampled_models = [model for model in logged_models if model not in retired_models]
        strata = list_strata(database, sampled_models)
        sample = draw_sample(database, calls, sampled_models, strata, options.sample_size)
        trial = _Trial(build_baseline_policy(router, models, alias_tables), router, judge, options)
        try:
            result = asyncio.run(trial.run(sample, providers))
            break
        except _RetiredModelsError as error:
            retired_models += error.args
            if set(retired_models).issuperset(logged_models):
                raise TurnoutError(
                    "the trial stopped: calls to every logged model fail (not_found): "
                    f"{', '.join(retired_models)}; check the provider's base_url and its model names"
                ) from None
            print(escape_unprintable(_describe_retired_models(error.args)), file=sys.stderr)
    result.refused_models = unpriced_names
    if retired_models:
        result.notes.append(_describe_retired_models(retired_models))
    return result


class _Trial:
    def __init__(self, baseline: Policy, router: Router, judge: Judge, options: TrialOptions) -> None:
        self._baseline = baseline
        self._prices = router.routes.prices
        # A check would escalate, or call a service; the trial needs each model's own answer.
        self._router = Router(revise(baseline, checks=None), self._prices, explore=False)
        self._judge = judge
        self._options = options

    async def run(self, sample: Sequence[SampledCall], providers: Providers) -> TrialResult:
        options = self._options
        async with ProviderClient(providers) as client:
            grader = Grader(self._judge, self._router, client)
            requests = list(map(Planner(self._router, grader, self._judge).plan_request, sample))
            if not any(request.calls for request in requests):
                raise TurnoutError(
                    "--trial: expected a model that can serve the sampled requests for no more than "
                    "the logged one, got none; name one with --candidate, and check its provider and key"
                )
            if options.max_usd is None:
                self._print_cost_estimate(requests, read_journal(options.output_directory))
                raise TurnoutError("--trial needs --max-usd, the most that it may spend; nothing was sent")
            with open_journal(options.output_directory) as journal:
                expected_usd = self._print_cost_estimate(requests, journal)
                runner = TrialRunner(Executor(client), grader, self._router, journal, options.max_usd)
                await _run_until_signal(runner, requests)
                if runner.stop_reason not in (None, CAP_REACHED):
                    raise TurnoutError(
                        f"the trial stopped: {runner.stop_reason}. It has spent "
                        f"{format_dollars(journal.spent_usd)}; the same command resumes it"
                    )
                if runner.retired_models:
                    raise _RetiredModelsError(*sorted(runner.retired_models))
                return self._build_result(requests, journal, runner, grader, expected_usd)

    def _print_cost_estimate(self, requests: Sequence[PlannedRequest], journal: Journal) -> float:
        """Print the plan, and return the expected USD of the calls that are left."""
        distinct = {request.grading_key: request for request in requests if request.calls}
        costs = [compute_expected_cost(request, journal) for request in distinct.values()]
        lines = [
            f"The trial sends {format_requests(len(distinct))} to {', '.join(_list_models(requests))}, "
            f"and {self._judge.model} grades the answers.",
            f"Expected cost: {format_dollars(sum(costs))}, if answers are as long as the logged ones.",
        ]
        if journal.entries:
            lines.append(
                f"Resuming {self._options.output_directory}: {format_dollars(journal.spent_usd)} is spent."
            )
        if (max_usd := self._options.max_usd) is not None:
            remaining_usd = max(0, max_usd - journal.spent_usd - journal.reserved_usd)
            count = sum(total <= remaining_usd for total in accumulate(costs))
            suffix = f", which covers at most {format_requests(count)}" if count < len(costs) else ""
            lines.append(f"Cap: {format_dollars(max_usd)}{suffix}.")
        print("\n".join(map(escape_unprintable, lines)), file=sys.stderr, flush=True)
        return sum(costs)

    def _build_result(
        self,
        requests: Sequence[PlannedRequest],
        journal: Journal,
        runner: TrialRunner,
        grader: Grader,
        expected_usd: float,
    ) -> TrialResult:
        options = self._options
        attempted = requests[: runner.started_count]
        finished = [request for request in attempted if not request.calls or get_grades(request, journal)]
        labeled_set_path = options.output_directory / "labeled.jsonl"
        policy_path = options.output_directory / "policy.toml"
        write_labeled_set(labeled_set_path, finished, journal, grader.rater)
        conclusion = learn_first_policy(
            labeled_set_path, finished, journal, self._baseline, self._prices, options.objective
        )
        save_policy(conclusion.policy, policy_path)
        return TrialResult(
            status=conclusion.status,
            reason=conclusion.reason,
            judge=grader.model,
            models=_list_models(requests),
            keep_quality=options.objective.quality_ratio,
            best_model=conclusion.optimization.best_single_model if conclusion.optimization else None,
            expected_cost_usd=expected_usd,
            max_usd=options.max_usd or 0,
            spent_usd=round(journal.spent_usd, 12),
            unconfirmed_usd=round(journal.reserved_usd, 12) or 0,
            graded_count=sum(bool(request.calls) for request in finished),
            is_cap_reached=runner.stop_reason == CAP_REACHED,
            labeled_set_path=str(labeled_set_path),
            policy_path=str(policy_path),
            policy=conclusion.policy.version,
            total=conclusion.total,
            workloads=conclusion.workloads,
            notes=list(_describe_failures(runner, len(attempted) - len(finished))),
        )


def _select_judge(model: str | None, router: Router) -> Judge:
    """Return the policy's `[judge]`, for its rubrics, with `model` if that is given."""
    table = router.policy.judge
    if not (model := model or (table.model if table else None)):
        raise TurnoutError("--trial needs --judge MODEL, or a [judge] table in the policy")
    if (route := router.routes.find_route(model)) is None:
        raise TurnoutError(
            f"--judge: expected a model with a price, got `{model}`; check the name or set --prices"
        )
    return table.model_copy(update={"model": route.model}) if table else Judge(model=route.model, daily_usd=0)


async def _run_until_signal(runner: TrialRunner, requests: Sequence[PlannedRequest]) -> None:
    """The first signal lets the requests in progress finish. A second has its default effect."""
    loop = asyncio.get_running_loop()

    def remove_handlers() -> None:
        for signal_number in _STOP_SIGNALS:
            loop.remove_signal_handler(signal_number)

    def handle_signal() -> None:
        remove_handlers()
        runner.stop("it was interrupted")
        print("Waiting for the requests in progress; interrupt again to abandon them.", file=sys.stderr)

    for signal_number in _STOP_SIGNALS:
        loop.add_signal_handler(signal_number, handle_signal)
    try:
        with show_progress("Trial", len(requests)) as advance:
            await runner.run_requests(requests, advance)
    except* OSError as errors:  # the journal cannot be written
        raise errors.exceptions[0] from None
    finally:
        remove_handlers()


def _list_models(requests: Sequence[PlannedRequest]) -> list[str]:
    return list(dict.fromkeys(call.model for request in requests for call in request.calls))


def _describe_retired_models(models: Sequence[str]) -> str:
    return (
        f"Left out of the trial and its savings: the logged calls to {', '.join(models)}, "
        "which the provider does not have (not_found)."
    )


def _describe_failures(runner: TrialRunner, ungraded_count: int) -> Iterator[str]:
    if errors := [
        f"{count:,} of {model} ({error})" for (model, error), count in runner.error_counts.most_common()
    ]:
        yield f"Failed calls in this run: {'; '.join(errors)}."
    if ungraded_count:
        yield (
            f"Left out without a grade: {format_requests(ungraded_count)}. The same command "
            "repeats the calls that were not billed."
        )
