"""`turnout disable` and `turnout enable`."""

from contextlib import suppress
from typing import Annotated

import typer

from router.errors import BadPolicy, TurnoutError
from router.events.types import MAX_NAME_CHARS
from streams.cli.flags import add_broker_flags
from streams.settings import Settings
lazy from analytics.output import escape_unprintable
lazy from router.model_names import is_model_listed
lazy from router.policy.base import format_suggestion
lazy from router.policy.loading import load_policy
lazy from streams.kafka import clients
lazy from streams.kafka.topics import Topics, ensure_topics
lazy from streams.policies.disabled import build_disabled_record
lazy from streams.policies.registry import read_release_state
lazy from streams.policies.state import ReleaseState
lazy from streams.policies.topic import write_records

NameArgument = Annotated[
    str, typer.Argument(metavar="NAME", help="A model, such as `openai/gpt-6-luna`, or a provider: `openai`.")
]
ForceOption = Annotated[bool, typer.Option("--force", help="Accept a name that no policy or price list has.")]


@add_broker_flags
def run_disable(settings: Settings, name: NameArgument, force: ForceOption = False) -> None:
    """Stop using a model or a provider, for all tenants.

    Routers, gateways and executors obey at once, and calls in flight finish. `turnout enable` undoes it.
    """
    if not 0 < len(name) <= MAX_NAME_CHARS:
        raise TurnoutError(f"NAME: expected 1 to {MAX_NAME_CHARS} characters, got {len(name)}")
    models = clients.run(_disable_name(settings, name, force))
    print(
        escape_unprintable(
            f"Disabled {name}" + (f": {', '.join(models)}" if models not in ([], [name]) else "")
        )
    )


@add_broker_flags
def run_enable(settings: Settings, name: NameArgument) -> None:
    """Use a disabled model or provider again."""
    print(escape_unprintable(clients.run(_enable_name(settings, name))))


async def _disable_name(settings: Settings, name: str, force: bool) -> list[str]:
    """Return the models of the known policies that `name` covers."""
    state = await read_release_state(settings)
    known_models = _list_models(state)
    models = [model for model in known_models if is_model_listed(model, (name,))]
    # A misspelled name would report success, and leave the model in use.
    if not (models or force or state.prices.get_live_table().find_prices(name)):
        names = sorted({*known_models, *(model.partition("/")[0] for model in known_models)})
        raise TurnoutError(
            f"NAME: unknown model or provider `{name}` (see --force); {format_suggestion(name, names)}"
        )
    await ensure_topics(settings, Topics.of(settings).policies)
    await write_records(settings, [build_disabled_record(name, is_disabled=True)])
    return models


async def _enable_name(settings: Settings, name: str) -> str:
    """Remove each entry that `name` covers, and return the message to print."""
    disabled = (await read_release_state(settings)).disabled.names
    covering = [other for other in disabled if is_model_listed(name, (other,))]
    # `openai/x` and `x` are spellings of one model, but the provider `openai` is not.
    removed = [
        other
        for other in disabled
        if is_model_listed(other, (name,))
        or (other in covering and other.lower() != name.partition("/")[0].lower())
    ]
    if providers := [other for other in covering if other not in removed]:
        raise TurnoutError(f"NAME: the provider of {name} is disabled; run `turnout enable {providers[0]}`")
    if not removed:
        return f"{name} is not disabled. Disabled: {', '.join(disabled) or 'none'}"
    await write_records(settings, [build_disabled_record(other, is_disabled=False) for other in removed])
    return f"Enabled {', '.join(removed)}"


def _list_models(state: ReleaseState) -> list[str]:
    """Return the models of the live policies, of the workers' own, and of the default preset."""
    releases = [release for tenant in state.tenants for release in state.list_active_releases(tenant)]
    policies = [load_policy("default")]
    for release in (*releases, *state.announcements):
        with suppress(BadPolicy):  # announced by a newer worker
            policies.append(release.decode_policy())
    return sorted({model for policy in policies for model in policy.models})
