"""Generates command-line flags from the fields of `Settings`, so that each setting is defined once."""

import inspect
import os
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin
lazy from difflib import get_close_matches

import typer
from pydantic import SecretStr

from streams.settings import ENV_PREFIX, Settings, get_env_var_name

type Command = Callable[..., None]


def add_setting_flags(*setting_names: str) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's `settings` parameter with one flag per setting name."""

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            _warn_about_misspelled_env_vars()
            flags = {name: arguments.pop(name) for name in setting_names}
            command(settings=Settings.load(**flags), **arguments)

        parameters = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.name != "settings"
        ]
        parameters += map(_build_flag_parameter, setting_names)
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate_command


add_broker_flags = add_setting_flags("broker", "topic_prefix")


def list_non_secret_settings() -> list[str]:
    """Return the settings that may have a flag. Secrets may not: other users can read a command line."""
    fields = Settings.model_fields.items()
    return [name for name, field in fields if SecretStr not in get_args(field.annotation)]


def _warn_about_misspelled_env_vars() -> None:
    """An unknown `TURNOUT_*` variable is not an error, because other programs also set such variables."""
    for env_var in sorted(name for name in os.environ if name.startswith(ENV_PREFIX)):
        name = env_var.removeprefix(ENV_PREFIX).lower()
        if name and name not in Settings.model_fields and (suggestion := _find_similar_setting(name)):
            typer.echo(
                f"note: {env_var} is not a setting; did you mean {get_env_var_name(suggestion)}?", err=True
            )


def _find_similar_setting(name: str) -> str | None:
    """Return the closest match for `name`, or else the shortest setting that starts or ends with it."""
    if close_matches := get_close_matches(name, Settings.model_fields, n=1, cutoff=0.85):
        return close_matches[0]
    partial_matches = (
        setting
        for setting in Settings.model_fields
        if setting.startswith(name) or setting.endswith(f"_{name}")
    )
    return min(partial_matches, key=len, default=None)


def _build_flag_parameter(setting_name: str) -> inspect.Parameter:
    field = Settings.model_fields[setting_name]
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    default_help = "" if field.default is None else f" Default: {field.default}."
    option = typer.Option(
        help=f"{field.description}{default_help}".replace("`", ""),
        envvar=get_env_var_name(setting_name),
        metavar="|".join(choices) or "VALUE",
        show_default=False,
    )
    # Flags are passed on as strings, so that `Settings` validates them like environment variables.
    flag_type: Any = bool | None if field.annotation is bool else str | None
    return inspect.Parameter(
        setting_name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[flag_type, option]
    )
