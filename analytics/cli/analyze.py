"""`turnout report`, `turnout replay` and `turnout evaluate`."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from analytics.cli.options import (
    DEFAULT_STORE,
    LIVE_POLICY,
    BrokerOption,
    HtmlOption,
    LivePolicyOption,
    RaterOption,
    RegistryFactory,
    RegistryOptions,
    SinceOption,
    StoreOption,
    TenantOption,
    TopicPrefixOption,
    UntilOption,
    WorkloadOption,
)
from router.cli import LIBRARY_PRICES, JsonOption, PricesOption, load_price_table
from router.errors import TurnoutError
lazy from analytics.charts import render_svg_document
lazy from analytics.datasets.labeled import read_labeled_prompts
lazy from analytics.evaluate.comparison import compare_policies
lazy from analytics.evaluate.render import build_cost_chart, build_gap_chart, print_comparison
lazy from analytics.evaluate.runner import EvaluationRun
lazy from analytics.output import show_progress
lazy from analytics.replay.summary import print_replay, replay, serialize_replay
lazy from analytics.report.builder import build_report, read_demo_notice
lazy from analytics.report.html import render_html
lazy from analytics.report.text import print_report, serialize_report
lazy from analytics.scope import Scope
lazy from analytics.store.reader import connect, require_decisions
lazy from router.policy.loading import load_policy

TopOption = Annotated[
    int, typer.Option("--top", envvar="TURNOUT_REPORT_TOP", min=1, help="Maximum number of rows per table.")
]
ReplayPricesOption = Annotated[
    str | None,
    typer.Option(
        "--prices",
        envvar="TURNOUT_PRICES",
        help=f"A shared price file, `{LIVE_POLICY}` for the workers' prices, or `{LIBRARY_PRICES}`. "
        "Default: the prices that each decision logged.",
    ),
]
DataOption = Annotated[
    str,
    typer.Option(
        "--data",
        envvar="TURNOUT_DATA",
        metavar="FILE",
        help="Labeled prompts, as Parquet or JSON Lines. If it has splits, only `test` rows are used.",
    ),
]
PoliciesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--policy",
        metavar="POLICY",
        envvar="TURNOUT_POLICY",
        help="A preset name or a policy file. Repeatable.",
    ),
]
PoliciesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="POLICY", help="Like --policy. With neither, `default`.")
]
StrongModelOption = Annotated[
    str | None,
    typer.Option(
        "--strong",
        envvar="TURNOUT_STRONG",
        metavar="MODEL",
        help="The strong model. By default, inferred from the policies' tiers.",
    ),
]
WeakModelOption = Annotated[
    str | None,
    typer.Option(
        "--weak",
        envvar="TURNOUT_WEAK",
        metavar="MODEL",
        help="The weak model. By default, inferred from the policies' tiers.",
    ),
]
GapChartOption = Annotated[
    Path | None,
    typer.Option(
        "--chart",
        envvar="TURNOUT_CHART",
        dir_okay=False,
        help="Plot the quality gap recovered against the share of strong-model calls, as SVG.",
    ),
]
CostChartOption = Annotated[
    Path | None,
    typer.Option(
        "--cost-chart", envvar="TURNOUT_COST_CHART", dir_okay=False, help="Plot quality against cost, as SVG."
    ),
]


@dataclass(frozen=True)
class AnalyzeCommands:
    """Each `run_*` method is a Typer command, and its docstring is the command's help text."""

    open_registry: RegistryFactory

    def run_report(
        self,
        store_directory: StoreOption = DEFAULT_STORE,
        tenant: TenantOption = None,
        workload: WorkloadOption = None,
        since: SinceOption = None,
        until: UntilOption = None,
        as_json: JsonOption = False,
        html_path: HtmlOption = None,
        max_rows: TopOption = 20,
        rater: RaterOption = None,
    ) -> None:
        """Report the tier distribution, cost and quality of logged decisions."""
        is_html_on_stdout = html_path == Path("-")
        if is_html_on_stdout and as_json:
            raise TurnoutError("--json and --html - both write to stdout; pass a file path to --html")
        scope = Scope.parse(tenant, since, until, workload)
        with connect(store_directory) as connection, show_progress("Aggregating decisions", 1) as advance:
            require_decisions(connection, scope)
            report = build_report(connection, scope, advance, rater)
        if notice := read_demo_notice(store_directory):
            print(notice, file=sys.stderr)
        if is_html_on_stdout:
            print(render_html(report, max_rows, notice), end="")
        elif html_path:
            _write_output_file(html_path, render_html(report, max_rows, notice))
        if as_json:
            sys.stdout.buffer.write(serialize_report(report))
        elif not html_path:
            print_report(report, max_rows)

    def run_replay(
        self,
        policy_source: LivePolicyOption,
        prices_source: ReplayPricesOption = None,
        store_directory: StoreOption = DEFAULT_STORE,
        tenant: TenantOption = None,
        workload: WorkloadOption = None,
        since: SinceOption = None,
        until: UntilOption = None,
        as_json: JsonOption = False,
        broker: BrokerOption = None,
        topic_prefix: TopicPrefixOption = None,
    ) -> None:
        """Replay logged traffic under another policy, and show the changes in tier and cost."""
        scope = Scope.parse(tenant, since, until, workload)
        registry = RegistryOptions(self.open_registry, broker, topic_prefix, tenant)
        policy = registry.load_policy(policy_source)
        prices = registry.load_prices(prices_source) if prices_source else None
        with connect(store_directory) as connection:
            require_decisions(connection, scope)
            count_sql = f"SELECT count(*) FROM decisions WHERE {scope.where}"
            [(decision_count,)] = connection.execute(count_sql, scope.parameters).fetchall()
            with show_progress("Replaying", decision_count) as advance:
                result = replay(connection, policy, scope, advance, prices=prices)
        if as_json:
            print(json.dumps(serialize_replay(result, policy), indent=2))
        else:
            print_replay(result, policy)

    def run_evaluate(
        self,
        data_path: DataOption,
        policy_options: PoliciesOption = None,
        policy_arguments: PoliciesArgument = None,
        prices_source: PricesOption = None,
        strong_model: StrongModelOption = None,
        weak_model: WeakModelOption = None,
        gap_chart_path: GapChartOption = None,
        cost_chart_path: CostChartOption = None,
        as_json: JsonOption = False,
    ) -> None:
        """Compare policies on labeled prompts, against the random, length and oracle baselines."""
        _validate_chart_path("--chart", gap_chart_path)
        _validate_chart_path("--cost-chart", cost_chart_path)
        policy_sources = [*(policy_options or ()), *(policy_arguments or ())] or ["default"]
        policies = {source: load_policy(source) for source in policy_sources}
        prices = load_price_table(prices_source)
        run = EvaluationRun(
            read_labeled_prompts(data_path, "test"), policies, weak_model, strong_model, prices
        )
        comparison = compare_policies(run)
        if as_json:
            typer.echo(comparison.model_dump_json(indent=2))
        else:
            print_comparison(comparison)
        if gap_chart_path:
            _write_output_file(gap_chart_path, render_svg_document(build_gap_chart(run)))
        if cost_chart_path:
            _write_output_file(cost_chart_path, render_svg_document(build_cost_chart(run)))


def _validate_chart_path(option_name: str, path: Path | None) -> None:
    if path and (path.suffix.lower() != ".svg" or not path.parent.is_dir()):
        raise TurnoutError(f"{option_name}: expected an .svg file in an existing directory, got {path}")


def _write_output_file(path: Path, content: str) -> None:
    path.write_text(content, encoding="utf-8")
    print(f"Wrote {path}", file=sys.stderr)
