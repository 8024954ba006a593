"""The `[checks]` table: which answers the executor rejects, and how far it escalates."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from router.policy.base import PolicyTable, require_known_name

BUILT_IN_CHECKS = ("refusal", "empty", "truncated", "json_schema", "tool_calls")
# The pattern excludes URLs: a policy only names an endpoint of the local providers file.
CheckName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,63}$")]


class Checks(PolicyTable):
    refusal: bool = Field(True, description="Fails if the model or the provider's filter declined to answer.")
    empty: bool = Field(True, description="Fails if the answer has no text, tool call or media.")
    truncated: bool = Field(True, description="Fails if the answer stopped at a token limit.")
    json_schema: bool = Field(True, description="Fails if requested JSON is invalid or breaks its schema.")
    tool_calls: bool = Field(True, description="Fails on an unknown tool or invalid arguments.")
    http: tuple[CheckName, ...] = Field(
        (), max_length=8, description="Your own checks, by their names in the providers file."
    )
    task_success: tuple[str, ...] = Field((), description="The checks whose result is the `quality`.")
    max_escalations: int = Field(2, ge=0, le=16, description="The most moves to a higher tier per request.")

    @property
    def built_in_names(self) -> list[str]:
        """The built-in checks that are enabled."""
        return [name for name in BUILT_IN_CHECKS if getattr(self, name)]

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        if len({*BUILT_IN_CHECKS, *self.http}) < len(BUILT_IN_CHECKS) + len(self.http):
            raise ValueError(f"http: expected unique names that no built-in check has, got {list(self.http)}")
        for name in self.task_success:
            require_known_name("task_success", "check", name, [*self.built_in_names, *self.http])
        return self
