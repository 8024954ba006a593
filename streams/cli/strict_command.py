"""The class of every `turnout` command: no option value is silently dropped or split."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption


class StrictCommand(TyperCommand):
    """Rejects a repeated single-valued option, of which Typer would keep the last value."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for parameter in self.params:
            # A variable is one value even for a repeatable option. Typer would split it at whitespace.
            parameter.envvar_list_splitter = "\0"  # type: ignore[misc]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(occurrences).items():
            if count > 1 and isinstance(parameter, TyperOption) and _is_single_valued(parameter):
                names = " / ".join([*parameter.opts, *parameter.secondary_opts])
                ctx.fail(f"Option {names} was given {count} times; expected it at most once.")
        return super().parse_args(ctx, args)


def _is_single_valued(option: TyperOption) -> bool:
    """A flag without a `--no-` form has no value that a repetition could override."""
    return not option.multiple and (not option.is_flag or bool(option.secondary_opts))
