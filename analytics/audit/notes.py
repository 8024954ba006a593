"""States what an audit's figures include, assume and leave out."""

from collections.abc import Iterator, Mapping, Sequence

from analytics.audit.projection import Status
from analytics.audit.result import AuditResult
from analytics.output import format_count, format_dollars, format_percent
from router.policy.schema import Policy

_MAX_PRICE_DEVIATION = 0.05
_MAX_NAMED_MODELS = 5
_UNCHANGED_REASONS = {
    Status.NO_PROMPT: "without a prompt",
    Status.UNREADABLE_PROMPT: "with a prompt that is not a valid request",
    Status.NO_USAGE: "without an input token count",
    Status.REFUSED: "that the policy would refuse",
    Status.NOT_GENERATION: "for embeddings, media or tools",
    Status.CACHE_HIT: "answered from a response cache",
    Status.FAILED: "that failed",
}
_UNPROJECTED_TABLES = ("checks", "judge", "shadow", "limits")


def list_notes(
    result: AuditResult, totals: Mapping[str, float], policy: Policy, reused_id_count: int
) -> list[str]:
    """`totals` has the sums of the database's columns."""
    return [
        *_describe_projection(result, policy),
        *_describe_translation(round(totals["translated_count"])),
        *_describe_prices(result, totals),
        *_describe_rows(result, reused_id_count),
    ]


def format_requests(count: float) -> str:
    return f"{format_count(count)} request{'' if count == 1 else 's'}"


def format_model_names(models: Sequence[str | None]) -> str:
    names = ", ".join(model or "(unknown)" for model in models[:_MAX_NAMED_MODELS])
    return f"{names} and others" if len(models) > _MAX_NAMED_MODELS else names


def _describe_projection(result: AuditResult, policy: Policy) -> Iterator[str]:
    if result.moved_count:
        yield (
            "The projection uses the logged token counts. Another model's tokenizer and answer length differ."
        )
    if result.lost_cache_discount_usd:
        yield (
            f"The projection includes {format_dollars(result.lost_cache_discount_usd)} of "
            "lost cache discounts. "
            "A model that serves a whole conversation would earn part of that back."
        )
    unchanged = [
        f"{format_requests(count)} {reason}"
        for status, reason in _UNCHANGED_REASONS.items()
        if (count := result.statuses.get(status))
    ]
    if unchanged:
        yield f"Projected at their logged cost: {'; '.join(unchanged)}."
    if estimate := result.estimate:
        yield (
            f"In neither total: {format_requests(estimate.request_count)} without tokens or "
            "cost. Estimated from "
            f"the prompts, they cost {format_dollars(estimate.requested_cost_usd)} as requested, and "
            f"{format_dollars(estimate.projected_cost_usd)} under the policy. For a batch, "
            "add its output file."
        )
    if result.moved_count and policy.exploration:
        yield f"The projection includes the policy's {format_percent(policy.exploration)} exploration."
    if tables := [f"[{name}]" for name in _UNPROJECTED_TABLES if getattr(policy, name)]:
        yield f"The projection leaves out the effect of the policy's {', '.join(tables)}."


def _describe_translation(count: int) -> Iterator[str]:
    if count:
        yield (
            f"A proxy translated {format_requests(count)} to another API, which Turnout does not do. If you "
            "keep the proxy, set `translating_proxy = true` in the policy; a trial skips them otherwise."
        )


def _describe_prices(result: AuditResult, totals: Mapping[str, float]) -> Iterator[str]:
    if totals["computed_count"]:
        yield (
            f"The log has no cost for {format_requests(totals['computed_count'])}, so "
            f"{format_dollars(result.computed_cost_usd)} of the bill is their tokens at the price list, "
            "with only the cache discounts that the log records."
        )
    if count := result.statuses.get(Status.UNPRICED):
        yield (
            f"In neither total: {format_requests(count)} with no logged cost and no known price, "
            f"on {format_model_names(result.unpriced_models)}. Set their prices with --prices."
        )
    list_cost = totals["compared_list_cost"]
    deviation = totals["compared_logged_cost"] / list_cost - 1 if list_cost else 0
    if result.moved_count and abs(deviation) > _MAX_PRICE_DEVIATION:
        yield (
            f"The logged costs are {format_percent(abs(deviation))} "
            f"{'above' if deviation > 0 else 'below'} the "
            "price list, by which moved requests are priced. If you have other rates, set them with --prices."
        )
    if count := round(totals["no_batch_rate_count"]):
        yield (
            "Priced without a batch discount, because the model has no batch rates: "
            f"{format_requests(count)}."
        )


def _describe_rows(result: AuditResult, reused_id_count: int) -> Iterator[str]:
    if result.duplicate_count:
        yield f"Rows merged with another row of the same call: {format_count(result.duplicate_count)}."
    if len(result.sources) > 1:
        yield "A call that two tools logged counts twice, unless both have its response id or its span id."
    if reused_id_count:
        yield (
            "Several batches use the same custom_id, so input and output files were paired "
            "in the order given."
        )
    if result.bad_row_count:
        yield f"Invalid rows, which no figure includes: {format_count(result.bad_row_count)}."
