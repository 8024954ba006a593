"""`turnout audit`: the bill in another tool's logs, what a policy would have cost, and a trial of quality."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
lazy from pydantic_core import to_json

from analytics.cli.options import HtmlOption
from router.cli import JsonOption, PolicyOption, PricesOption, load_price_table, validate_name
from router.errors import TurnoutError
lazy from analytics.audit.bad_rows import BadRowReporter
lazy from analytics.audit.database import CallDatabase
lazy from analytics.audit.files.log_file import open_log_files
lazy from analytics.audit.job import audit_logs
lazy from analytics.audit.reader import LogReader
lazy from analytics.audit.render import print_summary, render_html
lazy from analytics.audit.result import AuditResult
lazy from analytics.audit.sources.base import ReadOptions
lazy from analytics.audit.summary import build_summary
lazy from router.router import Router
lazy from streams.trial.job import run_trial
lazy from streams.trial.options import TrialOptions
lazy from streams.trial.result import TrialResult
lazy from streams.trial.summary import add_trial

FilesArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE",
        help="LiteLLM spend logs, OpenTelemetry GenAI spans, Langfuse exports or OpenAI batch files, as JSON "
        "Lines, JSON, CSV or Parquet, plain or gzip; - reads standard input.",
    ),
]
TopOption = Annotated[
    int,
    typer.Option(
        "--top", envvar="TURNOUT_REPORT_TOP", min=1, max=1000, help="Maximum number of rows per table."
    ),
]
TenantFieldOption = Annotated[
    str | None,
    typer.Option(metavar="PATH", callback=validate_name, help="The field with the tenant, such as end_user."),
]
WorkloadFieldOption = Annotated[
    str | None,
    typer.Option(
        metavar="PATH", callback=validate_name, help="The field with the workload, such as metadata.feature."
    ),
]
TrialOption = Annotated[
    bool,
    typer.Option(
        "--trial",
        help="Measure quality: send a sample to the candidate models, grade the answers, and write a labeled "
        "set and a policy. With --max-usd, this spends money.",
    ),
]
MaxUsdOption = Annotated[
    float | None,
    typer.Option(
        metavar="USD",
        help="Trial: the cap on spend, resumed runs included. Without it, the expected cost is only printed.",
    ),
]
JudgeOption = Annotated[
    str | None,
    typer.Option(
        metavar="MODEL", help="Trial: the model that grades. Default: that of the policy's [judge]."
    ),
]
CandidateOption = Annotated[
    list[str] | None,
    typer.Option(
        "--candidate",
        metavar="MODEL",
        help="Trial: a model to compare with the logged ones; repeatable. Default: one from each tier.",
    ),
]
ProvidersOption = Annotated[
    Path | None,
    typer.Option(envvar="TURNOUT_PROVIDERS", metavar="FILE", help="Trial: the providers file."),
]
SampleSizeOption = Annotated[
    int | None, typer.Option(min=1, max=20_000, help="Trial: the maximum number of requests. Default: 400.")
]
KeepQualityOption = Annotated[
    float | None,
    typer.Option(
        envvar="TURNOUT_KEEP_QUALITY",
        help="Trial: the share of the best model's quality to keep. Default: 0.98.",
    ),
]
OutputDirectoryOption = Annotated[
    Path | None,
    typer.Option(
        metavar="DIRECTORY",
        file_okay=False,
        help="Trial: where to write its files, and resume from. Default: turnout-trial.",
    ),
]


def run_audit(
    files: FilesArgument,
    policy: PolicyOption = "default",
    prices: PricesOption = None,
    as_json: JsonOption = False,
    html_path: HtmlOption = None,
    max_rows: TopOption = 20,
    tenant_field: TenantFieldOption = None,
    workload_field: WorkloadFieldOption = None,
    trial: TrialOption = False,
    max_usd: MaxUsdOption = None,
    judge: JudgeOption = None,
    candidates: CandidateOption = None,
    providers: ProvidersOption = None,
    sample_size: SampleSizeOption = None,
    keep_quality: KeepQualityOption = None,
    output_directory: OutputDirectoryOption = None,
) -> None:
    """Show the bill in your LLM logs, and what a policy would have cost.

    It needs no Kafka and, without --trial, no key and no network. It exits with 1 if a row was invalid.
    """
    trial_arguments = (max_usd, judge, candidates or None, sample_size, output_directory)
    if not trial and any(argument is not None for argument in trial_arguments):
        raise TurnoutError(
            "--max-usd, --judge, --candidate, --sample-size and --output-directory need --trial"
        )
    if as_json and str(html_path) == "-":
        raise TurnoutError("--json and --html - both write to stdout; give --html a file")
    trial_options = TrialOptions(providers, keep_quality, *trial_arguments) if trial else None
    router = Router(policy, load_price_table(prices))
    options = ReadOptions(tenant_field, workload_field)
    trial_result = None
    with open_log_files(files) as log_files, closing(CallDatabase()) as database:
        result = audit_logs(LogReader(log_files, options, BadRowReporter()), router, database)
        if trial_options:
            calls = LogReader(log_files, options, BadRowReporter(is_silent=True))
            trial_result = run_trial(calls, database, router, trial_options)
    if html_path or not as_json:
        _write_summary(result, trial_result, html_path, max_rows)
    if as_json:
        document = result.model_dump() | ({"trial": trial_result} if trial_result else {})
        sys.stdout.buffer.write(to_json(document, indent=2) + b"\n")
    if result.bad_row_count:
        sys.stdout.flush()
        raise TurnoutError(f"invalid rows were skipped: {result.bad_row_count:,}")


def _write_summary(
    result: AuditResult, trial_result: TrialResult | None, html_path: Path | None, max_rows: int
) -> None:
    summary = build_summary(result, max_rows, has_trial=trial_result is not None)
    if trial_result:
        add_trial(summary, trial_result)
    if html_path is None:
        print_summary(summary)
    elif str(html_path) == "-":
        print(render_html(summary), end="")
    else:
        html_path.write_text(render_html(summary), "utf-8")
        print(f"Wrote {html_path}", file=sys.stderr)
