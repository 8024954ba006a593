"""The result of a trial. The fields of these models are the keys under `trial` in `--json`."""

from typing import Literal

from pydantic import BaseModel

type Interval = tuple[float, float]  # 95%


class Saving(BaseModel):
    """The policy's effect on the logged calls that the sample represents. Negative for a loss."""

    request_count: int
    sample_size: int
    logged_cost_usd: float
    saving_usd: float
    saving_interval: Interval
    mix: dict[str, float]  # each model's share of the requests
    moved_share: float
    relative_quality: float | None = None  # the optimizer's estimate, as a fraction of the best model's
    relative_quality_interval: Interval | None = None


class WorkloadSaving(Saving):
    workload: str | None
    mean_grades: dict[str, float]  # by model
    verdict: Literal["move", "move part", "stay", "unproven"] = "unproven"


class TrialResult(BaseModel):
    status: Literal["changed", "unchanged", "refused"]  # the optimizer's
    reason: str
    judge: str
    models: list[str]
    keep_quality: float
    best_model: str | None
    expected_cost_usd: float  # printed before this run
    max_usd: float
    spent_usd: float  # in all runs
    unconfirmed_usd: float  # the most that interrupted calls can have cost besides
    graded_count: int
    is_cap_reached: bool
    labeled_set_path: str
    policy_path: str
    policy: str
    total: Saving | None
    workloads: list[WorkloadSaving]
    notes: list[str]
    refused_models: list[str] = []  # the log's model names that have no price, and so cannot be a ceiling
