"""The response event: the answer to a request, or the reason that there is none."""

from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field

from router.events.types import Api, Count, Dollars, Name, RequestId

ResponseStatus = Literal["ok", "refused", "failed"]


class Response(TypedDict):
    """The executor's output for one decision. Fields that do not apply are null."""

    decision_id: Annotated[Name, Field(description="Copied from the decision.")]
    id: Annotated[RequestId, Field(description="Copied from the request.")]
    tenant: Annotated[str, Field(description="Copied from the request.")]
    session_id: Annotated[str | None, Field(description="Copied from the request.")]
    status: Annotated[
        ResponseStatus, Field(description="`refused` if the decision was; `failed` if no model answered.")
    ]
    provider: Annotated[str | None, Field(description="The part of `model` before the slash.")]
    model: Annotated[str | None, Field(description="The model that answered, or else the last that failed.")]
    tier: Annotated[str | None, Field(description="The tier of `model`.")]
    api: Annotated[Api | None, Field(description="The API whose format `response` has.")]
    cost_usd: Annotated[Dollars, Field(description="The total of all attempts.")]
    attempts: Annotated[Count, Field(description="The number of the last outcome's attempt.")]
    error: Annotated[str | None, Field(description="The error class, or the reason for a refusal.")]
    failed_check: Annotated[
        Name | None, Field(description="A check that the answer failed, if no stronger model replaced it.")
    ]
    response: Annotated[
        dict[str, Any] | None, Field(description="The provider's body: the answer, or its error.")
    ]
