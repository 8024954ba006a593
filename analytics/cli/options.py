"""Options shared by the analytics commands, and their interface to the policy registry."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, Protocol

import typer

from router.cli import LIBRARY_PRICES, load_price_table, validate_name
from router.errors import TurnoutError
lazy from router.events.request import DEFAULT_TENANT
lazy from router.policy.loading import load_policy
lazy from router.policy.schema import Policy
lazy from router.pricing.table import PriceTable

DEFAULT_STORE = Path("store")
# The value of `--policy` and of `--prices` that selects what the workers use.
LIVE_POLICY = "live"
_DEFAULT_PRESET = "default"


def _validate_output_path(option: typer.CallbackParam, output_path: Path | None) -> Path | None:
    """Reject a missing parent directory before the job starts, because the job may run for minutes."""
    if output_path and not output_path.parent.is_dir():
        raise TurnoutError(f"{option.opts[0]}: directory {output_path.parent} does not exist")
    return output_path


HtmlOption = Annotated[
    Path | None,
    typer.Option(
        "--html",
        metavar="FILE",
        dir_okay=False,
        callback=_validate_output_path,
        help="Write a self-contained HTML page instead of printing tables; - writes it to stdout.",
    ),
]
StoreOption = Annotated[Path, typer.Option("--store", envvar="TURNOUT_STORE", help="The store directory.")]
TenantOption = Annotated[
    str | None,
    typer.Option(
        "--tenant", envvar="TURNOUT_TENANT", callback=validate_name, help="Only this tenant's decisions."
    ),
]
RaterOption = Annotated[
    str | None,
    typer.Option(
        "--rater",
        envvar="TURNOUT_RATER",
        help="Whose ratings to use: `team`, `check`, `judge:MODEL` or another name. "
        "Default: the rater with the most ratings.",
    ),
]
WorkloadOption = Annotated[
    str | None,
    typer.Option(
        "--workload",
        envvar="TURNOUT_WORKLOAD",
        callback=validate_name,
        help="Only this workload's decisions.",
    ),
]
SinceOption = Annotated[
    str | None,
    typer.Option(
        "--since",
        envvar="TURNOUT_SINCE",
        help="Start time, inclusive: a timestamp (UTC), or an age such as 7d.",
    ),
]
UntilOption = Annotated[
    str | None,
    typer.Option(
        "--until",
        envvar="TURNOUT_UNTIL",
        help="End time, exclusive: a timestamp (UTC), or an age such as 1h.",
    ),
]
OutOption = Annotated[
    Path | None,
    typer.Option(
        "--out",
        envvar="TURNOUT_OUT",
        dir_okay=False,
        callback=_validate_output_path,
        help="Output file for the new policy.",
    ),
]
MaxCostOption = Annotated[
    float | None,
    typer.Option(
        envvar="TURNOUT_MAX_COST", metavar="USD", help="Maximize quality within this mean cost per request."
    ),
]
LivePolicyOption = Annotated[
    str,
    typer.Option(
        "--policy",
        envvar="TURNOUT_POLICY",
        help=f"A preset, a file, or `{LIVE_POLICY}` for the tenant's live policy.",
    ),
]
StartingPolicyOption = Annotated[
    str | None,
    typer.Option(
        "--policy",
        envvar="TURNOUT_POLICY",
        help=f"A preset, a file, or `{LIVE_POLICY}` for the tenant's live policy. "
        f"Default: `{LIVE_POLICY}` with --publish, else `{_DEFAULT_PRESET}`.",
    ),
]
LivePricesOption = Annotated[
    str | None,
    typer.Option(
        "--prices",
        envvar="TURNOUT_PRICES",
        help=f"A shared price file, `{LIVE_POLICY}` for the workers' prices, or `{LIBRARY_PRICES}`. "
        f"Default: `{LIVE_POLICY}` with --policy {LIVE_POLICY} or --publish, else `{LIBRARY_PRICES}`.",
    ),
]
PublishOption = Annotated[bool, typer.Option("--publish", help="Make the new policy live for the tenant.")]
CanaryOption = Annotated[
    float | None,
    typer.Option(
        "--canary", metavar="PERCENT", help="Publish to this percentage of the tenant's sessions only."
    ),
]
BrokerOption = Annotated[
    str | None,
    typer.Option(
        "--broker", envvar="TURNOUT_BROKER", help="Kafka bootstrap servers, for live policies and prices."
    ),
]
TopicPrefixOption = Annotated[
    str | None,
    typer.Option(
        "--topic-prefix", envvar="TURNOUT_TOPIC_PREFIX", help="The policy topic is PREFIX.policies."
    ),
]


class NoLivePolicyError(TurnoutError):
    """No policy is published, and no worker has announced its own."""


class PolicyRegistry(Protocol):
    """Reads and publishes live policies. `streams` implements it, so `analytics` does not import Kafka."""

    def get_live_policy(self, tenant: str) -> Policy:
        """Return the stable policy of `tenant`, ignoring any canary. Raise `NoLivePolicyError` if none."""

    def get_live_prices(self) -> PriceTable:
        """Return the installed price library with the shared prices that are in force."""

    def publish_policy(self, policy: Policy, tenant: str, canary_percent: float | None) -> str:
        """Publish `policy` for `tenant`, and return a message that describes the resulting release."""


# Called as `open_registry(broker, topic_prefix)`.
type RegistryFactory = Callable[[str | None, str | None], PolicyRegistry]


class StartingPoint(NamedTuple):
    """What a job starts from. `source` is a preset name, a file path or `LIVE_POLICY`."""

    source: str
    policy: Policy
    prices: PriceTable


@dataclass(frozen=True)
class RegistryOptions:
    """A command's validated registry options. The registry is opened only by a method that needs it."""

    open_registry: RegistryFactory
    broker: str | None
    topic_prefix: str | None
    tenant: str | None
    publish: bool = False
    canary_percent: float | None = None

    def __post_init__(self) -> None:
        if self.canary_percent is not None and not self.publish:
            raise TurnoutError(f"--canary {self.canary_percent:g} requires --publish")
        validate_canary_percent(self.canary_percent)

    def load_starting_point(self, policy_source: str | None, prices_source: str | None) -> StartingPoint:
        """Resolve `--policy` and `--prices`. A job that publishes starts from what it would replace."""
        source = policy_source or (LIVE_POLICY if self.publish else _DEFAULT_PRESET)
        try:
            policy = self.load_policy(source)
        except NoLivePolicyError:
            if policy_source:
                raise
            source = _DEFAULT_PRESET
            policy = load_policy(source)
        if prices_source is None and (self.publish or source == LIVE_POLICY):
            prices_source = LIVE_POLICY
        return StartingPoint(source, policy, self.load_prices(prices_source))

    def load_prices(self, source: str | None) -> PriceTable:
        """Load `source`: `LIVE_POLICY`, or a value that `load_price_table` accepts."""
        if source == LIVE_POLICY:
            return self.open_registry(self.broker, self.topic_prefix).get_live_prices()
        return load_price_table(source)

    def load_policy(self, source: str) -> Policy:
        """Load `source`: a preset name, a file path or `LIVE_POLICY`."""
        if source != LIVE_POLICY:
            return load_policy(source)
        registry = self.open_registry(self.broker, self.topic_prefix)
        return registry.get_live_policy(self.tenant or DEFAULT_TENANT)

    def publish_if_requested(self, policy: Policy) -> None:
        """If `publish` is set, publish `policy` and print the registry's message to stderr."""
        if self.publish:
            registry = self.open_registry(self.broker, self.topic_prefix)
            message = registry.publish_policy(policy, self.tenant or DEFAULT_TENANT, self.canary_percent)
            typer.echo(message, err=True)


def is_from_environment(context: typer.Context, parameter_name: str) -> bool:
    """Return whether the parameter's value came from its variable, not from the command line."""
    source = context.get_parameter_source(parameter_name)
    return source is not None and source.name == "ENVIRONMENT"


def validate_canary_percent(canary_percent: float | None) -> None:
    if canary_percent is not None and not 0 < canary_percent < 100:
        raise TurnoutError(
            f"--canary must be greater than 0 and less than 100, got {canary_percent:g}; "
            "omit it to publish to all sessions"
        )
