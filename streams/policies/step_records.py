"""The records of `--role optimize` on the policy topic.

One record holds a step, the whole state after it, and any policy that it releases, so a step is atomic.
Its value is two lines: a `StepEntry`, then the policy as JSON or nothing.
"""

from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from router.errors import BadPolicy, format_validation_error
from router.events.rollout_step import RolloutStep
from router.events.types import Name
from router.policy.schema import Policy
from streams.policies.controls import NO_CONTROLS, Controls
from streams.policies.topic import ExtensionKey, PolicyKey, PolicyRecord

type Metric = Literal["quality", "errors", "cost", "latency"]


class StepKey(ExtensionKey, frozen=True):
    version: Literal["rollout"] = "rollout"
    tenant: Name
    step: Name

    def build_record(self, value: bytes | None) -> PolicyRecord:
        return PolicyRecord(self.model_dump_json().encode(), value)


class Baseline(BaseModel, frozen=True):
    """A metric over the sessions before a canary."""

    mean: float
    high: float  # the 99th percentile


class CanaryPlan(BaseModel, frozen=True):
    """Everything that the tests of a canary must fix before it serves a request, and its current stage."""

    stable: Name
    candidate: Name
    rater: Name
    predicted_quality_loss: float
    predicted_cost_ratio: float
    baselines: dict[Metric, Baseline]
    started_at: AwareDatetime
    percent: Annotated[float, Field(gt=0, lt=100)]
    stage_started_at: AwareDatetime
    previous_ended_at: AwareDatetime | None = None  # of the last canary, which may have had this candidate


class Incident(BaseModel, frozen=True):
    """A model's outcomes in this period are not compared with later ones."""

    model: Name
    metric: Metric
    since: AwareDatetime
    until: AwareDatetime
    suspension_count: int = 0


class RolloutState(BaseModel, frozen=True):
    canary: CanaryPlan | None = None
    canary_ended_at: AwareDatetime | None = None
    controls: Controls = NO_CONTROLS
    learned_at: AwareDatetime | None = None
    paused_at: AwareDatetime | None = None  # an operator's later publish ends the pause
    paused_until: AwareDatetime | None = None
    rollback_count: int = 0  # since the last promotion
    released_versions: tuple[Name, ...] = ()  # an operator's rollback of one of these rejects it
    rejected_until: dict[Name, AwareDatetime] = {}  # by version
    incidents: tuple[Incident, ...] = ()


class StepEntry(BaseModel, frozen=True):
    step: RolloutStep
    state: RolloutState
    sequence: int  # 1 more than the previous step's
    after: str | None  # identifies the tenant's latest record when the step was planned

    @property
    def key(self) -> StepKey:
        return StepKey(tenant=self.step["tenant"], step=self.step["step_id"])

    @property
    def release_key(self) -> PolicyKey | None:
        """The key of the release that the step makes, which an operator's rollback refers to."""
        step = self.step
        if step["action"] not in ("start", "widen", "promote") or not step["candidate"]:
            return None
        return PolicyKey(
            kind="release",
            version=step["candidate"],
            tenant=step["tenant"],
            canary=step["percent"],
            at=step["ts"],
        )


def build_step_record(entry: StepEntry, policy: Policy | None = None) -> PolicyRecord:
    policy_json = policy.to_json() if policy else b""
    return entry.key.build_record(b"\n".join([entry.model_dump_json().encode(), policy_json]))


def split_step_value(value: bytes) -> tuple[bytes, bytes]:
    """Return the JSON of the entry, and that of the policy."""
    entry_json, _, policy_json = value.partition(b"\n")
    return entry_json, policy_json


def parse_step_record(key: StepKey, value: bytes) -> tuple[StepEntry, bytes]:
    """Return the entry and the policy's JSON. Raises `BadPolicy`."""
    entry_json, policy_json = split_step_value(value)
    try:
        entry = StepEntry.model_validate_json(entry_json)
    except ValidationError as error:
        raise BadPolicy(f"rollout step {key.step}: {format_validation_error(error)}") from None
    if entry.key != key:
        raise BadPolicy(f"rollout step {key.step}: expected the key's tenant and step_id in the value")
    return entry, policy_json
