"""The `[learned]` table: the cost weight, and the parameters that predict each model's quality and cost."""

from base64 import b64decode
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from router.events.types import Name, Proportion, Timestamp
from router.policy.base import BoundedFloat, PolicyTable, require_known_name
from router.policy.rules import FEATURE_NAMES

MAX_COST_WEIGHT = 1e15

CostWeight = Annotated[float, Field(ge=0, le=MAX_COST_WEIGHT)]


class Matrix(PolicyTable):
    """A quantized matrix: integers times one scale per column. It is compact and cannot contain NaN."""

    bits: Literal[8, 16] = Field(description="The width of each signed, little-endian integer.")
    scales: tuple[BoundedFloat, ...] = Field(min_length=1, description="One per column.")
    data: str = Field(repr=False, description="The integers in row-major order, Base64-encoded.")

    @property
    def shape(self) -> tuple[int, int]:
        return len(b64decode(self.data)) // self._row_bytes, len(self.scales)

    @property
    def _row_bytes(self) -> int:
        return self.bits // 8 * len(self.scales)

    @model_validator(mode="after")
    def _validate_data_size(self) -> Self:
        size = len(b64decode(self.data, validate=True))
        if size % self._row_bytes != 0:
            raise ValueError(
                f"data: expected a multiple of the row size ({self._row_bytes} bytes), got {size}"
            )
        return self


class Inputs(PolicyTable):
    """The predictor's inputs, in this order, followed by the rule-based score."""

    features: tuple[str, ...] = Field(min_length=2, description="Features used as raw values.")
    densities: tuple[str, ...] = Field(min_length=2, description="Features used as counts per 100 words.")
    word_lists: tuple[Name, ...] = Field((), description="Signals whose match counts are used.")

    @property
    def names(self) -> tuple[str, ...]:
        densities = (f"{name}_per_100_words" for name in self.densities)
        return (*self.features, *densities, *self.word_lists, "rules_score")

    @field_validator("features", "densities")
    @classmethod
    def _validate_feature_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            require_known_name("inputs", "feature", name, FEATURE_NAMES)
        return names


class LearnedSegment(PolicyTable):
    """The terms of one workload or tenant."""

    offsets: tuple[BoundedFloat, ...] = Field((), description="Added to the heads; one for each, or none.")
    cost_weight: CostWeight | None = Field(None, description="Replaces the table's `cost_weight`.")


class Learned(PolicyTable):
    """The heads are each model's quality, followed by each model's output length if costs were learned."""

    cost_weight: CostWeight = Field(
        description="The route that maximizes `quality - cost_weight * cost_usd` is selected."
    )
    models: tuple[Name, ...] = Field(min_length=2, description="The models that had enough outcomes.")
    input_shares: tuple[Proportion, ...] = Field(
        (), description="If costs were learned: the fraction of each model's input list price that was paid."
    )
    period: tuple[Timestamp, Timestamp] | None = Field(None, description="Time range of the training data.")
    inputs: Inputs
    scaling: Matrix = Field(description="The mean and multiplier that standardize each input's logarithm.")
    mixing: Matrix = Field(description="Maps the inputs to the interactions; the last row is a constant.")
    weights: Matrix = Field(
        description="Maps the inputs, the interactions, a constant and a text indicator to the heads."
    )
    wording: Matrix | None = Field(None, description="Maps hashed byte 4-grams of the text to the heads.")
    workloads: dict[Name, LearnedSegment] = Field({}, description="Terms by workload.")
    tenants: dict[Name, LearnedSegment] = Field({}, description="Terms by tenant.")

    def get_cost_weight(self, tenant: str | None, workload: str | None) -> float:
        """Return the tenant's cost weight, else the workload's, else the table's."""
        for segment in (self.tenants.get(tenant or ""), self.workloads.get(workload or "")):
            if segment and segment.cost_weight is not None:
                return segment.cost_weight
        return self.cost_weight

    @model_validator(mode="after")
    def _validate_shapes(self) -> Self:
        model_count = len(self.models)
        if len(set(self.models)) < model_count:
            raise ValueError(f"models: expected unique names, got {list(self.models)}")
        if len(self.input_shares) not in (0, model_count):
            raise ValueError(
                f"input_shares: expected {model_count} values (one per model), got {len(self.input_shares)}"
            )
        input_count = len(self.inputs.names)
        interaction_count = len(self.mixing.scales)
        head_count = model_count + len(self.input_shares)
        _require_shape("scaling", self.scaling, (input_count, 2))
        _require_shape("mixing", self.mixing, (input_count + 1, interaction_count))
        _require_shape("weights", self.weights, (input_count + interaction_count + 2, head_count))
        if self.wording:
            bucket_count = 1 << max(1, self.wording.shape[0].bit_length() - 1)  # must be a power of two
            _require_shape("wording", self.wording, (bucket_count, head_count))
        for name, segment in (*self.workloads.items(), *self.tenants.items()):
            if len(segment.offsets) not in (0, head_count):
                raise ValueError(
                    f"offsets of `{name}`: expected {head_count} (one per head), got {len(segment.offsets)}"
                )
        return self


def _require_shape(name: str, matrix: Matrix, expected: tuple[int, int]) -> None:
    if matrix.shape != expected:
        raise ValueError(f"{name}: expected shape {expected}, got {matrix.shape}; run `turnout learn` again")
