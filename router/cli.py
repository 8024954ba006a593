"""The `route`, `explain` and `schema` commands, and the options that other commands share."""

import json
import os
import sys
from collections.abc import Iterator
from datetime import datetime
from enum import StrEnum, auto
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter

from router.errors import BadEvent
from router.events.attempt import AttemptOutcome
from router.events.codec import MAX_EVENT_BYTES, encode_json, parse_request
from router.events.decision import CouncilDecision, Decision, Signal
from router.events.request import Request
from router.events.response import Response
from router.events.sample import Sample

# Lazy, because commands that do not route import this module for its options.
lazy from router.policy.schema import Policy
lazy from router.policy.segments import SegmentTable
lazy from router.pricing.table import PriceTable, build_price_table, load_shared_prices
lazy from router.request_files import RequestFileReader
lazy from router.router import Router

# The `--prices` value that selects the price library without shared prices.
LIBRARY_PRICES = "library"


def validate_name(name: str | None) -> str | None:
    """Reject an empty name, as from an unset shell variable, which would otherwise select the default."""
    if name is not None and not name.strip():
        raise typer.BadParameter(f"expected a name, got {name!r}")
    return name


def load_price_table(source: str | None) -> PriceTable:
    """Return the price library with the shared price file `source`, if it is not None or `LIBRARY_PRICES`."""
    if source is None or source == LIBRARY_PRICES:
        return build_price_table()
    return build_price_table(load_shared_prices(source))


PricesOption = Annotated[
    str | None,
    typer.Option(
        "--prices",
        envvar="TURNOUT_PRICES",
        metavar="FILE",
        help="A shared price file. It overrides the price library, and a policy's own prices override it.",
    ),
]
PolicyOption = Annotated[
    str, typer.Option("--policy", envvar="TURNOUT_POLICY", help="A preset name or a policy file.")
]
EventsArgument = Annotated[
    str, typer.Argument(metavar="FILE", help="JSON Lines, plain or .gz; - reads standard input.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
MaxEventBytesOption = Annotated[
    int, typer.Option(envvar="TURNOUT_MAX_EVENT_BYTES", min=1, help="Larger events are rejected.")
]


class SchemaName(StrEnum):
    REQUEST = auto()
    DECISION = auto()
    RESPONSE = auto()
    OUTCOME = auto()
    SAMPLE = auto()
    POLICY = auto()


def run_route(
    file: EventsArgument,
    policy: PolicyOption = "default",
    prices: PricesOption = None,
    forward_request: Annotated[
        bool,
        typer.Option(envvar="TURNOUT_FORWARD_REQUEST", help="Include the body to send in each decision."),
    ] = True,
    max_event_bytes: MaxEventBytesOption = MAX_EVENT_BYTES,
) -> None:
    """Print a decision for each request in a file, as JSON Lines in input order."""
    router = Router(policy, load_price_table(prices))

    def route_line(payload: bytes, position: str, received_at: datetime) -> Decision:
        return router.make_decision(parse_request(payload, position, received_at), forward=forward_request)

    output = sys.stdout.buffer
    decisions = RequestFileReader(file, route_line, max_event_bytes)
    for decision in decisions:
        output.write(encode_json(decision) + b"\n")
        if file == "-":
            output.flush()  # the writing process may block until it reads this decision
    output.flush()
    decisions.raise_if_invalid()


def run_explain(
    text: Annotated[
        str, typer.Argument(metavar="TEXT", help="A prompt, in quotes; - reads it from standard input.")
    ],
    policy: PolicyOption = "default",
    prices: PricesOption = None,
    tenant: Annotated[
        str | None,
        typer.Option(envvar="TURNOUT_TENANT", callback=validate_name, help="The request's tenant."),
    ] = None,
    workload: Annotated[
        str | None,
        typer.Option(envvar="TURNOUT_WORKLOAD", callback=validate_name, help="The request's workload."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model that the request asks for.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the policy's choice for a prompt, and why. It makes no exploration draw."""
    router = Router(policy, load_price_table(prices), explore=False)
    try:
        prompt = (sys.stdin.buffer.read() if text == "-" else os.fsencode(text)).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadEvent(f"TEXT: expected UTF-8, got an invalid byte at offset {error.start}") from None
    fields = {"prompt": prompt, "tenant": tenant, "workload": workload, "model": model}
    decision = router.route({name: value for name, value in fields.items() if value is not None})
    print(encode_json(decision).decode() if as_json else _format_explanation(decision, router.policy))


def run_schema(
    name: Annotated[
        SchemaName | None, typer.Argument(metavar="NAME", help="The schema to print; all if omitted.")
    ] = None,
) -> None:
    """Print the JSON Schema of requests, decisions, responses, outcomes, samples and policies."""
    schema_types: dict[SchemaName, Any] = {
        SchemaName.REQUEST: Request,
        SchemaName.DECISION: Decision,
        SchemaName.RESPONSE: Response,
        SchemaName.OUTCOME: AttemptOutcome,
        SchemaName.SAMPLE: Sample,
        SchemaName.POLICY: Policy,
    }
    schemas = {key: TypeAdapter(schema_type).json_schema() for key, schema_type in schema_types.items()}
    print(json.dumps(schemas[name] if name else schemas, indent=2))


def _format_explanation(decision: Decision, policy: Policy) -> str:
    header = f"{decision['tier']} -> {decision['model']}" if decision["model"] else "refused"
    fields = [f"{label:<12}{value}" for label, value in _iter_fields(decision, policy) if value]
    return "\n".join([header, decision["reasoning"], "", *_format_signals(decision["signals"]), *fields])


def _format_signals(signals: list[Signal]) -> list[str]:
    if not signals:
        return []
    width = max(len(signal["name"]) for signal in signals)
    lines = [
        f"  {signal['contribution']:+.3f}  {signal['name']:<{width}}  raw {signal['raw_value']:g}"
        for signal in sorted(signals, key=lambda signal: -abs(signal["contribution"]))
    ]
    return [*lines, ""]


def _iter_fields(decision: Decision, policy: Policy) -> Iterator[tuple[str, str | None]]:
    """Yield the (label, value) rows of an explanation. The caller skips empty values."""
    if (score := decision["score"]) is not None:
        yield "score", f"{score:g}"
    if score is not None and not policy.learned:
        values = SegmentTable(policy, "boundaries").get_value(decision["tenant"], decision["workload"])
        boundaries = zip(policy.tier_names[1:], values, strict=True)
        yield "boundaries", ", ".join(f"{tier} from {boundary:g}" for tier, boundary in boundaries)
    yield "confidence", f"{decision['confidence']:.2f}"
    yield "source", decision["source"]
    yield "category", decision["category"]
    yield "workload", decision["workload"]
    if (cost := decision["estimated_cost"]) is not None:
        yield "cost", f"${cost:.6f} estimated; {_describe_baseline(decision)}"
        yield "api", decision["api"]
    yield "changes", ", ".join(decision["request_changes"] or ())
    if council := decision.get("council"):
        yield from _iter_council_fields(council)
    predictions = decision.get("predictions") or {}
    yield "predictions", ", ".join(f"{model} {quality:.2f}" for model, quality in predictions.items())
    yield "fallbacks", ", ".join(decision["fallbacks"])
    if policy.exploration and decision["eligible_models"]:
        yield "exploration", f"{100 * policy.exploration:g}% of such requests get a random eligible route"
    yield "policy", decision["policy"]
    yield "prices", decision["prices"]


def _describe_baseline(decision: Decision) -> str:
    """Compare with the requested model, or with the top tier only if the request names no model."""
    if (model := decision["requested_model"]) is None:
        return f"the top tier would be ${decision['top_tier_cost']:.6f}"
    if (cost := decision["requested_cost"]) is None:
        return f"the requested {model} has no known price"
    return f"the requested {model} would be ${cost:.6f}"


def _iter_council_fields(council: CouncilDecision) -> Iterator[tuple[str, str | None]]:
    yield "keywords", ", ".join(council["query_features"]["keywords"])
    yield "members", ", ".join(council["recommended_models"])
    yield "protocol", council["recommended_protocol"]
    yield "excluded", ", ".join(council["excluded_models"])
    yield "warnings", "; ".join(council["bias_warnings"])
    yield "memory", council["learning_status"]
