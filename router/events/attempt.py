"""The outcome that an executor writes for one attempt."""

from typing import Annotated

from pydantic import Field

from router.events.outcome import Outcome
from router.events.types import Timestamp


# Not part of `Outcome`, from which the store derives its columns: `decisions` already has these three.
class AttemptOutcome(Outcome, total=False):
    """An outcome with the fields from which sessions and spend are rebuilt. The store ignores them."""

    tenant: Annotated[str | None, Field(description="Copied from the decision, for spend limits.")]
    session_id: Annotated[str | None, Field(description="Copied from the decision, for session state.")]
    ts: Annotated[Timestamp | None, Field(description="When the attempt ended.")]
