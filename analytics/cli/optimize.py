"""The commands that produce a new policy: `turnout tune` and `turnout learn`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from analytics.cli.options import (
    DEFAULT_STORE,
    BrokerOption,
    CanaryOption,
    LivePricesOption,
    MaxCostOption,
    OutOption,
    PublishOption,
    RaterOption,
    RegistryFactory,
    RegistryOptions,
    SinceOption,
    StartingPolicyOption,
    StoreOption,
    TenantOption,
    TopicPrefixOption,
    UntilOption,
    WorkloadOption,
)
from analytics.estimators.errors import InsufficientDataError
from analytics.optimize.objective import DEFAULT_KEEP_QUALITY, Objective, parse_shares
from analytics.scope import Scope
from router.cli import JsonOption
from router.errors import TurnoutError
from router.policy.loading import save_policy
from router.policy.schema import Policy
lazy from analytics.datasets.labeled import read_labeled_prompts
lazy from analytics.optimize.council.job import rebuild_council_memory
lazy from analytics.optimize.council.output import print_council_result
lazy from analytics.optimize.job import build_labeled_examples, learn_policy, load_store_examples, tune_policy
lazy from analytics.optimize.output import print_result
lazy from analytics.optimize.result import OptimizationResult
lazy from analytics.optimize.saving import save_tuned_policy
lazy from analytics.store.reader import connect
lazy from router.pricing.table import PriceTable

ShareOption = Annotated[
    str | None,
    typer.Option(
        envvar="TURNOUT_SHARE", metavar="TIER=SHARE,...", help="Give tiers these shares; needs no outcomes."
    ),
]
KeepQualityOption = Annotated[
    float | None,
    typer.Option(
        envvar="TURNOUT_KEEP_QUALITY",
        help="Minimize cost, keeping this share of the best model's quality. "
        f"Default: {DEFAULT_KEEP_QUALITY}.",
    ),
]
DataOption = Annotated[
    str | None,
    typer.Option(
        envvar="TURNOUT_DATA",
        metavar="FILE",
        help="Learn from labeled prompts (Parquet or JSON Lines) instead of the store.",
    ),
]
TextOption = Annotated[
    bool, typer.Option(envvar="TURNOUT_LEARN_TEXT", help="Learn from the prompts' text, if it is available.")
]
RandomRatingsOption = Annotated[
    bool,
    typer.Option(
        "--random-ratings",
        envvar="TURNOUT_RANDOM_RATINGS",
        help="State that whether an answer is rated does not depend on how good it is.",
    ),
]


@dataclass(frozen=True)
class OptimizeCommands:
    """The bound methods are Typer commands. They read and publish live policies through `open_registry`."""

    open_registry: RegistryFactory

    def run_tune(
        self,
        policy: StartingPolicyOption = None,
        out: OutOption = None,
        share: ShareOption = None,
        keep_quality: KeepQualityOption = None,
        max_cost: MaxCostOption = None,
        as_json: JsonOption = False,
        store: StoreOption = DEFAULT_STORE,
        tenant: TenantOption = None,
        workload: WorkloadOption = None,
        since: SinceOption = None,
        until: UntilOption = None,
        rater: RaterOption = None,
        random_ratings: RandomRatingsOption = False,
        prices: LivePricesOption = None,
        publish: PublishOption = False,
        canary: CanaryOption = None,
        broker: BrokerOption = None,
        topic_prefix: TopicPrefixOption = None,
    ) -> None:
        """Tune a policy's boundaries or cost weight, and report the effect on cost and quality.

        Without --out or --publish it only reports. If the log cannot support a change, it exits with 1.
        """
        objective = Objective(None if share is None else parse_shares(share), keep_quality, max_cost)
        scope = Scope.parse(tenant, since, until, workload)
        registry = RegistryOptions(self.open_registry, broker, topic_prefix, tenant, publish, canary)
        source, current_policy, price_table = registry.load_starting_point(policy, prices)
        with _report_insufficient_data(as_json):
            with connect(store) as db:
                examples = load_store_examples(
                    db,
                    current_policy,
                    scope,
                    use_text=False,
                    prices=price_table,
                    is_rating_random=random_ratings,
                    rater=rater,
                )
            result = tune_policy(examples, current_policy, objective)
        _report_result(result, as_json)
        # As with `learn`, a refusal about a learned policy is an error only if it prevents publishing.
        if result.status == "refused" and (publish or not current_policy.learned):
            raise InsufficientDataError(f"nothing was changed: {result.reason}")
        if out:
            save_tuned_policy(result.policy, source, out)
            typer.echo(f"Wrote {out}", err=True)
        if result.status == "changed":
            registry.publish_if_requested(result.policy)
        elif publish:
            typer.echo("Nothing was published, as the policy did not change.", err=True)

    def run_learn(
        self,
        policy: StartingPolicyOption = None,
        out: OutOption = None,
        data: DataOption = None,
        keep_quality: KeepQualityOption = None,
        max_cost: MaxCostOption = None,
        text: TextOption = True,
        as_json: JsonOption = False,
        store: StoreOption = DEFAULT_STORE,
        tenant: TenantOption = None,
        workload: WorkloadOption = None,
        since: SinceOption = None,
        until: UntilOption = None,
        rater: RaterOption = None,
        random_ratings: RandomRatingsOption = False,
        prices: LivePricesOption = None,
        publish: PublishOption = False,
        canary: CanaryOption = None,
        broker: BrokerOption = None,
        topic_prefix: TopicPrefixOption = None,
    ) -> None:
        """Learn from outcomes which model is the best trade-off for each request, or a council's rules.

        Without --out or --publish it only reports. --publish exits with 1 if the new policy is not better.
        """
        objective = Objective(None, keep_quality, max_cost)
        scope = Scope.parse(tenant, since, until, workload)
        registry = RegistryOptions(self.open_registry, broker, topic_prefix, tenant, publish, canary)
        if data and (since or until or workload or rater):
            raise TurnoutError(
                "--since, --until, --workload and --rater filter the store, "
                "so they cannot be combined with --data"
            )
        if publish and workload:
            raise TurnoutError(
                f"--workload {workload} learns from one workload, but --publish would apply the result to "
                "all. Omit --workload: `learn` fits each workload"
            )
        source, current_policy, price_table = registry.load_starting_point(policy, prices)
        if current_policy.council:
            if data or objective != Objective():
                raise TurnoutError(
                    f"--policy {source}: a council learns from the store, "
                    "without --data, --keep-quality or --max-cost"
                )
            new_policy = _learn_council(store, current_policy, scope, price_table, as_json)
            refusal = None
        else:
            with _report_insufficient_data(as_json):
                if data:
                    rows = read_labeled_prompts(data, "train")
                    examples = build_labeled_examples(rows, current_policy, use_text=text, prices=price_table)
                else:
                    with connect(store) as db:
                        examples = load_store_examples(
                            db,
                            current_policy,
                            scope,
                            use_text=text,
                            prices=price_table,
                            is_rating_random=random_ratings,
                            rater=rater,
                        )
                result = learn_policy(examples, current_policy, objective)
            _report_result(result, as_json)
            new_policy = result.policy
            refusal = result.refusal
        if out:
            save_policy(new_policy, out)
            typer.echo(f"Wrote {out}", err=True)
        if refusal and publish:
            raise TurnoutError(f"not published: {refusal}")
        registry.publish_if_requested(new_policy)


@contextmanager
def _report_insufficient_data(as_json: bool) -> Iterator[None]:
    """With `as_json`, print the status of a job that stops before it has any estimate."""
    try:
        yield
    except InsufficientDataError as error:
        if as_json:
            typer.echo(
                json.dumps({"status": "refused", "reason": str(error), "refusal": str(error)}, indent=2)
            )
        raise InsufficientDataError(f"nothing was changed: {error}") from None


def _learn_council(
    store_directory: Path, policy: Policy, scope: Scope, prices: PriceTable, as_json: bool
) -> Policy:
    with connect(store_directory) as db:
        result = rebuild_council_memory(db, policy, scope, prices)
    if as_json:
        typer.echo(result.model_dump_json(indent=2))
    else:
        print_council_result(result)
    return result.policy


def _report_result(result: OptimizationResult, as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(result.to_dict(), indent=2))
    else:
        print_result(result)
