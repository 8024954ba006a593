"""Examples from a labeled dataset, in which several models' outcomes are known for each prompt."""

from array import array
from collections.abc import Iterable

import numpy as np

from analytics.datasets.encoding import RequestEncoder
from analytics.datasets.examples import Examples, build_observations
from analytics.datasets.labeled import LabeledPrompt, build_request
from analytics.output import show_progress
from router.errors import TurnoutError


def encode_labeled_prompts(rows: Iterable[LabeledPrompt], encoder: RequestEncoder) -> Examples:
    """Raises `TurnoutError` unless the policy's tiers list at least two of the labeled models."""
    router = encoder.router
    routes = router.eligibility.unfiltered.routes
    arms: dict[str, int | None] = {}
    labels = array("d")  # per label: row, arm, quality, cost
    weights = array("d")
    row_count = 0
    refused_count = 0
    with show_progress("Reading prompts") as advance:
        for index, row in enumerate(rows):
            advance(1)
            request = build_request(row, index)
            timestamp = request["ts"]
            assert timestamp
            if not encoder.add_request(router.extract_features(request), timestamp):
                refused_count += 1
                continue
            for label in row["outcomes"]:
                if (model := label["model"]) not in arms:
                    model_routes = router.routes.get_routes(model)
                    is_listed = model_routes and model_routes[0].tier is not None
                    arms[model] = routes.index(model_routes[0]) if is_listed else None
                if (arm := arms[model]) is not None and label["quality"] is not None:
                    cost_usd = label.get("cost_usd")
                    labels.extend(
                        (row_count, arm, label["quality"], np.nan if cost_usd is None else cost_usd)
                    )
            weights.append(row.get("weight") or 1)
            row_count += 1
    # The counts sum to the number of rows, whatever the scale of the weights.
    decision_counts = np.array(weights) * (row_count / (sum(weights) or 1))
    requests = encoder.build_requests(decision_counts, np.arange(row_count))
    if len(set(arms.values()) - {None}) < 2:
        raise TurnoutError(
            "the policy's tiers must list at least two of the labeled models "
            f"({', '.join(map(repr, arms))}), but they list {', '.join(map(repr, requests.models))}"
        )
    label_rows, label_arms, qualities, costs = np.frombuffer(labels).reshape(-1, 4).T
    indices = (label_rows.astype(np.intp), label_arms.astype(np.intp))
    notes = []
    if unlisted := [repr(model) for model, arm in arms.items() if arm is None]:
        notes.append(f"No tier lists these models, so their outcomes are excluded: {', '.join(unlisted)}.")
    return Examples(
        requests,
        ratings=build_observations(requests, *indices, qualities),
        costs=build_observations(requests, *indices, costs),
        sampled_counts=np.ones(row_count),
        propensities=np.ones((row_count, len(requests.routes))),
        rated_count=len(np.unique(label_rows)),
        use_text=encoder.use_text,
        excluded_counts={"refused by the policy": refused_count} if refused_count else {},
        notes=notes,
    )
