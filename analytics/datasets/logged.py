"""Examples from the store, where usually only the served model's outcome is known.

An observation belongs to the route that the decision started: its quality is that of the answer that
was served, after any fallback, and its cost is that of all attempts.
"""

import json
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache

import numpy as np
import pyarrow as pa

from analytics.datasets.encoding import RequestEncoder
from analytics.datasets.examples import NO_ARM, EncodedRequests, Examples, LogSummary, build_observations
from analytics.datasets.rating_patterns import describe_imbalance, find_session_ratings
from analytics.datasets.repricing import TOKEN_COLUMNS, Repricer, move_to_day
from analytics.datasets.sampling import sample_decisions
from analytics.datasets.stored_features import reextract_features, stream_stored_features
from analytics.datasets.versions import has_same_heads, list_changed_word_lists, load_versions
from analytics.estimators.arrays import BoolArray, FloatArray, IntArray
from analytics.estimators.clusters import Observations, factorize_keys
from analytics.output import show_progress
from analytics.scope import Scope
from analytics.store.engine import Connection
from analytics.store.raters import build_rated_view_sql, choose_rater, list_named_raters
from analytics.store.reader import require_decisions

_MAX_STALE_FRACTION = 0.05  # of the decisions, for a word list to remain an input
# With this many decisions that the policy can score exactly, the others do not represent the traffic.
_MIN_EXACT_DECISIONS = 1000
_PROGRESS_INTERVAL_ROWS = 4096
# The ratings are a random sample if this fraction of them has a `sample_rate`.
_MIN_DRAWN_FRACTION = 0.99

# The keys of `left_out` in `--json`.
DIFFERENT_ROUTES = "routed among other tiers, models, options or limits"
SUBSTITUTED = "of a model that is not the decision's, without a failed attempt"

# Equal requests share a `request_index`, in order of first occurrence.
_INDICES_SQL = """
CREATE OR REPLACE TEMP TABLE indices AS
WITH keyed AS (
    SELECT decision_key, row_number() OVER (ORDER BY ts, decision_key) - 1 AS row_index,
        list_contains($stale_versions, policy) AND NOT has_request AS is_stale,
        list_contains($own_versions, policy) AS is_own,
        hash(features, matches, constraints, tenant, workload, text_key, is_stale,
            CASE WHEN is_own THEN predictions END) AS request_key
    FROM sampled
)
SELECT * EXCLUDE (request_key), min(row_index) OVER (PARTITION BY request_key) AS request_index FROM keyed"""

_REQUESTS_SQL = """
CREATE OR REPLACE TEMP VIEW distinct_requests AS
SELECT request_index, ts, tenant, workload, features, matches, constraints, {request} AS request
FROM sampled JOIN indices USING (decision_key) {join} WHERE row_index = request_index"""
_BODIES_JOIN_SQL = """LEFT JOIN (
    SELECT hash(decision_id) AS decision_key, request FROM decisions
    WHERE hash(decision_id) IN (SELECT decision_key FROM sampled WHERE has_request)
) USING (decision_key)"""

_DECISIONS_SQL = """
SELECT request_index, epoch_us(ts) AS time, (session_key >> 1)::BIGINT AS session, weight, quality, failed,
    is_drawn,
    coalesce(is_substituted, false) AS is_substituted, is_stale, is_own, estimated_cost, policy,
    model IS DISTINCT FROM proposed_model OR tier IS DISTINCT FROM proposed_tier AS is_explored,
    to_json([tier, model, options])::VARCHAR AS route
FROM sampled JOIN indices USING (decision_key) ORDER BY row_index"""

# `rate` is the policy's exploration rate, derived from the logged propensity.
_PROPENSITIES_SQL = """
WITH draws AS (
    SELECT request_index, weight, propensity, proposed_tier, proposed_model, eligible_tiers, eligible_models,
        coalesce(eligible_weights, [1 / len(eligible_models) FOR arm IN eligible_models]) AS shares,
        coalesce(shares[list_position(list_zip(eligible_tiers, eligible_models), (tier, model))], 0) AS share,
        CASE WHEN tier IS DISTINCT FROM proposed_tier OR model <> proposed_model THEN propensity / share
            WHEN share < 1 THEN (1 - propensity) / (1 - share) ELSE 0 END AS rate
    FROM sampled JOIN indices USING (decision_key)
), arms AS (
    SELECT request_index, proposed_tier AS tier, proposed_model AS model, weight * (1 - rate) AS mass
    FROM draws
    UNION ALL
    SELECT request_index, unnest(eligible_tiers), unnest(eligible_models), weight * rate * unnest(shares)
    FROM draws
)
SELECT request_index, to_json([tier, model, NULL])::VARCHAR AS route, sum(mass) AS mass
FROM arms WHERE isfinite(mass) GROUP BY ALL ORDER BY ALL"""

_CALLS_SQL = f"""
SELECT row_index, calls.model, shadow, calls.quality, error IS NOT NULL AS has_error, cost_usd,
    {", ".join(TOKEN_COLUMNS)}, service_tier, ts, policy, prices, features.input_tokens AS estimated_tokens,
    to_json([NULL, calls.model, NULL])::VARCHAR AS route
FROM {{outcomes}} calls JOIN sampled ON hash(decision_id) = decision_key JOIN indices USING (decision_key)
WHERE calls.model IS NOT NULL ORDER BY row_index, shadow, attempt, calls.model"""

_PREDICTIONS_SQL = """
SELECT request_index, [predictions[model] FOR model IN $models] AS predictions
FROM sampled JOIN indices USING (decision_key) WHERE row_index = request_index AND is_own"""


def read_logged_examples(
    db: Connection,
    encoder: RequestEncoder,
    scope: Scope,
    *,
    is_rating_random: bool = False,
    rater: str | None = None,
) -> Examples:
    """Read a sample of the decisions in `scope`, with their outcomes. Raises `InsufficientDataError`.

    Only the ratings of `rater` are read. None selects the default rater.
    """
    require_decisions(db, scope)
    rater = choose_rater(db, scope.where, scope.parameters, rater)
    return _LogReader(db, encoder, scope, rater).build_examples(is_rating_random=is_rating_random)


class _LogReader:
    def __init__(self, db: Connection, encoder: RequestEncoder, scope: Scope, rater: str) -> None:
        self._db = db
        self._rater = rater
        self._encoder = encoder
        self._scope = scope
        self._router = encoder.router
        policy = encoder.router.policy
        with show_progress("Joining decisions to outcomes"):
            versions = db.execute(
                f"""SELECT policy FROM decisions WHERE {scope.where} AND status = 'routed'
                    GROUP BY policy ORDER BY max(ts) DESC, policy""",
                scope.parameters,
            ).fetchall()
            self._policies = load_versions(db, (version for (version,) in versions), policy)
            self._changed_lists = {
                version: list_changed_word_lists(logged, policy) for version, logged in self._policies.items()
            }
            self._with_text = encoder.reads_text or any(self._changed_lists.values())
            self._with_predictions = bool(policy.learned and policy.learned.wording)
            self._sample = sample_decisions(
                db, scope, rater, with_text=self._with_text, with_predictions=self._with_predictions
            )
            self._index_decisions()
        self._today = max(datetime.now(UTC), self._sample.period[1])
        self._decisions = db.sql(_DECISIONS_SQL).to_arrow_table()
        self._weights = self._get_column("weight")
        self._requests, self._row_by_index = self._encode_requests()
        self._rows = self._row_by_index[self._get_column("request_index")]
        self._find_arm = cache(self._find_arm_uncached)
        self._arms = self._map_routes(self._decisions["route"], self._rows)
        self._usable_mask = (self._arms != NO_ARM) & ~self._get_column("is_substituted")

    def build_examples(self, *, is_rating_random: bool) -> Examples:
        requests = self._requests
        calls_sql = _CALLS_SQL.format(outcomes=build_rated_view_sql("outcomes", self._rater))
        calls = self._db.sql(calls_sql).to_arrow_table()
        repricer = Repricer(self._db, self._router, self._policies, self._today)
        call_costs, unknown_mask = repricer.reprice_calls(calls)
        call_decisions = calls["row_index"].to_numpy()
        is_shadow = calls["shadow"].to_numpy()
        route_costs = self._sum_route_costs(
            *(x[~is_shadow] for x in (call_decisions, call_costs, unknown_mask))
        )
        shadow_arms = self._map_routes(calls["route"], self._rows[call_decisions])
        shadow_mask = is_shadow & ~calls["has_error"].to_numpy() & (shadow_arms != NO_ARM)

        served = np.flatnonzero(self._usable_mask)
        decisions = np.concatenate([served, call_decisions[shadow_mask]])
        arms = np.concatenate([self._arms[served], shadow_arms[shadow_mask]])
        qualities = np.concatenate([self._rate_routes()[served], calls["quality"].to_numpy()[shadow_mask]])
        costs = np.concatenate([route_costs[served], call_costs[shadow_mask]])
        shadow_flags = np.arange(len(decisions)) >= len(served)
        order = np.argsort(decisions, kind="stable")
        rated = order[~np.isnan(qualities[order])]
        ratings = self._build_observations(decisions[rated], arms[rated], qualities[rated])
        shared_mask = np.zeros(len(rated), bool)
        if (served_mask := ~shadow_flags[rated]).any():
            served_ratings = ratings.select_rows(served_mask)
            workloads = requests.workloads.indices[served_ratings.requests]
            shared_mask[served_mask] = find_session_ratings(served_ratings, workloads)
        rated_shadows = rated[~served_mask]
        answer_mask = self._usable_mask & ~self._get_column("failed")
        rating_rate, imbalance = self._measure_rating_rates(answer_mask)
        log = LogSummary(
            scope=self._scope,
            period=self._sample.period,
            versions=list(self._policies),
            rater=self._rater,
            rating_rate=rating_rate,
            is_rating_random=is_rating_random or self._is_random_sample(answer_mask),
            rating_imbalance=imbalance,
            off_policy_count=int(
                (shadow_flags[rated] | self._get_column("is_explored")[decisions[rated]]).sum()
            ),
            stale_word_lists=self._list_stale_word_lists(),
            trained_mask=self._find_trained_decisions()[decisions[rated]],
            predictions=self._query_predictions(),
        )
        return Examples(
            requests,
            ratings=replace(ratings, shared_mask=shared_mask),
            costs=self._build_observations(decisions[order], arms[order], costs[order]),
            sampled_counts=np.bincount(self._rows[self._rows >= 0]).astype(float),
            propensities=self._compute_propensities(decisions[rated_shadows], arms[rated_shadows]),
            rated_count=len(np.unique(decisions[rated])),
            use_text=self._encoder.use_text,
            log=log,
            excluded_counts=self._count_exclusions(),
            notes=list(self._iter_notes(log, repricer)),
        )

    def _get_column(self, name: str) -> np.ndarray:
        return np.asarray(self._decisions[name].to_numpy())

    def _get_version_indices(self) -> IntArray:
        return np.asarray(self._decisions["policy"].combine_chunks().dictionary_encode().indices.to_numpy())

    def _index_decisions(self) -> None:
        policy = self._router.policy
        parameters = {
            "stale_versions": [version for version, names in self._changed_lists.items() if names],
            "own_versions": [
                name for name, logged in self._policies.items() if has_same_heads(logged, policy)
            ],
        }
        self._db.execute(_INDICES_SQL, parameters)

    def _encode_requests(self) -> tuple[EncodedRequests, IntArray]:
        """Return the distinct requests, and the row of each `request_index`, or -1 if it is refused."""
        has_bodies = self._db.execute("SELECT 1 FROM sampled WHERE has_request LIMIT 1").fetchall()
        self._db.execute(
            _REQUESTS_SQL.format(request="request", join=_BODIES_JOIN_SQL)
            if has_bodies
            else _REQUESTS_SQL.format(request="NULL", join="")
        )
        request_indices = self._get_column("request_index")
        added_indices = array("q")
        with show_progress("Reading decisions", len(np.unique(request_indices))) as advance:
            stream = stream_stored_features(
                self._db, Scope(), "distinct_requests", ("request_index", "ts", "request")
            )
            for read_count, (row, stored) in enumerate(stream, 1):
                timestamp = move_to_day(row["ts"], self._today)
                body = row["request"]
                features = reextract_features(stored, body, timestamp, self._router) if body else stored
                if self._encoder.add_request(features, timestamp):
                    added_indices.append(row["request_index"])
                if read_count % _PROGRESS_INTERVAL_ROWS == 0:
                    advance(_PROGRESS_INTERVAL_ROWS)
        # The join returns rows in no fixed order; sort them so that the result is deterministic.
        order = np.argsort(added_indices)
        indices = np.array(added_indices, np.intp)[order]
        row_by_index = np.full(len(request_indices), -1)
        row_by_index[indices] = np.arange(len(indices))
        exact_weights = self._weights * ~self._get_column("is_stale")
        weights = exact_weights if exact_weights.sum() >= _MIN_EXACT_DECISIONS else self._weights
        decision_counts = np.bincount(request_indices, weights)[indices].astype(float)
        return self._encoder.build_requests(decision_counts, order), row_by_index

    def _map_routes(self, routes: pa.ChunkedArray, rows: IntArray) -> IntArray:
        """Return the arm of each of `routes` for the request in `rows`, or NO_ARM."""
        encoded = routes.combine_chunks().dictionary_encode()
        arms = np.array([self._find_arm(route) for route in encoded.dictionary.to_pylist()], np.intp)
        arms = arms[encoded.indices.to_numpy()]
        # A model in no tier is an arm only for the requests that are forced to it.
        is_tiered = np.array([route.tier is not None for route in self._requests.routes])[arms]
        is_valid = (rows >= 0) & (is_tiered | (arms == self._requests.options.arms_by_tier[rows, 0]))
        valid_arms: IntArray = np.where(is_valid, arms, NO_ARM)
        return valid_arms

    def _find_arm_uncached(self, route_json: str) -> int:
        """Return the arm of a logged [tier, model, options]. Other options make a model another arm."""
        tier, model, options = json.loads(route_json)
        resolved = self._router.routes.find_route(model) if model else None
        arms = [
            (route.tier != tier, arm)
            for arm, route in enumerate(self._requests.routes)
            if resolved and route.model == resolved.model
            if options is None or json.loads(options) == route.options
        ]
        return min(arms)[1] if arms else NO_ARM

    def _rate_routes(self) -> FloatArray:
        """Return each route's quality, or NaN. A sample of the routes whose attempts all failed have 0."""
        qualities: FloatArray = self._get_column("quality")
        return np.where(self._select_failures(~np.isnan(qualities)), 0, qualities)

    def _select_failures(self, observed_mask: BoolArray) -> BoolArray:
        """Select failures at the rate at which `observed_mask` selects answers.

        Every failure is known, but only some answers are observed. Each policy version can set another rate.
        """
        failed_mask = self._get_column("failed")
        strata = factorize_keys(self._arms, self._get_column("is_explored"), self._get_version_indices())
        answer_counts = np.bincount(strata, self._weights * ~failed_mask)
        observed_counts = np.bincount(strata, observed_mask)
        overall_rate = observed_counts.sum() / max(answer_counts.sum(), 1)
        rates = (observed_counts + overall_rate) / (answer_counts + 1)
        draws = np.random.default_rng(0).random(len(strata))
        selected_mask: BoolArray = failed_mask & (draws < rates[strata] * self._weights)
        return selected_mask

    def _sum_route_costs(self, decisions: IntArray, costs: FloatArray, unknown_mask: BoolArray) -> FloatArray:
        """Sum the attempts' `costs` by decision. A route has no cost unless its last attempt has one."""
        decision_count = len(self._decisions)
        totals = np.bincount(decisions, np.nan_to_num(costs), decision_count).astype(float)
        has_cost = np.zeros(decision_count, bool)
        has_cost[decisions] = ~np.isnan(costs)  # the last attempt is assigned last
        answer_mask = ~self._get_column("failed")
        has_cost &= answer_mask | self._select_failures(answer_mask)  # the sample favors failures
        # Where the store lacks the prices of the time, the logged estimate shows how they have changed.
        unknown = np.unique(decisions[unknown_mask])
        unknown = unknown[self._usable_mask[unknown] & (self._get_column("estimated_cost")[unknown] > 0)]
        estimates = self._requests.prices.estimated_costs[self._rows[unknown], self._arms[unknown]]
        totals[unknown] *= estimates / self._get_column("estimated_cost")[unknown]
        return np.where(has_cost, totals, np.nan)

    def _build_observations(self, decisions: IntArray, arms: IntArray, values: FloatArray) -> Observations:
        times = self._get_column("time")[decisions]
        sessions = self._get_column("session")[decisions]
        return build_observations(self._requests, self._rows[decisions], arms, values, times, sessions)

    def _compute_propensities(self, shadow_decisions: IntArray, shadow_arms: IntArray) -> FloatArray:
        """Return each arm's mean logged probability of serving each request, plus its shadow rate."""
        requests = self._requests
        arm_count = len(requests.routes)
        table = self._db.sql(_PROPENSITIES_SQL).to_arrow_table()
        rows = self._row_by_index[table["request_index"].to_numpy()]
        arms = self._map_routes(table["route"], rows)
        mask = arms != NO_ARM
        masses = np.zeros((len(requests), arm_count))
        np.add.at(masses, (rows[mask], requests.canonical_arms[arms[mask]]), table["mass"].to_numpy()[mask])
        totals = np.bincount(self._rows[self._rows >= 0], self._weights[self._rows >= 0])
        shadow_counts = np.bincount(
            requests.canonical_arms[shadow_arms], self._weights[shadow_decisions], arm_count
        )
        propensities: FloatArray = masses / totals[:, None] + shadow_counts / totals.sum()
        return propensities[:, requests.canonical_arms]

    def _is_random_sample(self, answer_mask: BoolArray) -> bool:
        """Return whether a draw selected the rated answers, and rating them failed alike for all models."""
        drawn_mask = self._get_column("is_drawn")
        rated_mask = ~np.isnan(self._get_column("quality"))
        if not rated_mask.any() or drawn_mask[rated_mask].mean() < _MIN_DRAWN_FRACTION:
            return False
        _, imbalance = self._measure_rating_rates(answer_mask & drawn_mask)
        return imbalance is None

    def _measure_rating_rates(self, mask: BoolArray) -> tuple[float, str | None]:
        """Return the fraction of the answers in `mask` that are rated, and any imbalance between models."""
        requests = self._requests
        if not mask.any():
            return 0, None
        rows = self._rows[mask]
        weights = self._weights[mask]
        rated_mask = ~np.isnan(self._get_column("quality")[mask])
        versions = self._get_version_indices()[mask]
        strata = factorize_keys(requests.workloads.indices[rows], requests.tenants.indices[rows], versions)
        models = requests.arm_models[self._arms[mask]]
        imbalance = describe_imbalance(requests.models, models, strata, weights, rated_mask)
        return float(np.average(rated_mask, weights=weights)), imbalance

    def _list_stale_word_lists(self) -> list[str]:
        stale_counts = Counter[str]()
        stale_versions = self._decisions["policy"].filter(self._decisions["is_stale"])
        for entry in stale_versions.value_counts().to_pylist():
            stale_counts.update(dict.fromkeys(self._changed_lists[entry["values"]], entry["counts"]))
        max_count = _MAX_STALE_FRACTION * len(self._decisions)
        return sorted(name for name, count in stale_counts.items() if count > max_count)

    def _find_trained_decisions(self) -> BoolArray:
        """Return the decisions in the training period of the current heads, except those that they made."""
        learned = self._router.policy.learned
        if not learned or not learned.period:
            return np.zeros(len(self._decisions), bool)
        start, end = (round(bound.timestamp() * 1e6) for bound in learned.period)
        times = self._get_column("time")
        mask: BoolArray = (start <= times) & (times <= end) & ~self._get_column("is_own")
        return mask

    def _query_predictions(self) -> FloatArray:
        learned = self._router.policy.learned
        models = list(learned.models) if learned else []
        predictions = np.full((len(self._requests), len(models)), np.nan)
        if self._with_predictions:
            table = self._db.sql(_PREDICTIONS_SQL, params={"models": models}).to_arrow_table()
            rows = self._row_by_index[table["request_index"].to_numpy()]
            values = table["predictions"].combine_chunks().flatten().to_numpy(zero_copy_only=False)
            predictions[rows[rows >= 0]] = values.reshape(-1, len(models))[rows >= 0]
        return predictions

    def _count_exclusions(self) -> dict[str, int]:
        weights = self._weights * ~np.isnan(self._get_column("quality"))
        masks = {
            DIFFERENT_ROUTES: self._arms == NO_ARM,
            SUBSTITUTED: (self._arms != NO_ARM) & ~self._usable_mask,
        }
        return {reason: count for reason, mask in masks.items() if (count := round(weights @ mask))}

    def _iter_notes(self, log: LogSummary, repricer: Repricer) -> Iterator[str]:
        sample = self._sample
        if list_named_raters(self._db):
            yield f"Only the ratings by {self._rater} were used; --rater selects another rater."
        if sample.sampled_count < sample.decision_count:
            yield f"A sample of {sample.sampled_count:,} of the {sample.decision_count:,} decisions was read."
        if repricer.repriced_models:
            models = ", ".join(sorted(repricer.repriced_models))
            yield f"The logged costs of these models were rescaled to today's prices: {models}."
        if log.stale_word_lists:
            yield (
                "These word lists changed since part of the log was written, so the scores of that part are "
                f"approximate, and a new learned policy omits them: {', '.join(log.stale_word_lists)}."
            )
