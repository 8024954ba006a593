"""SQL for quality by score: per score band, and just below each tier boundary."""

from analytics.store.report_views.totals import SCORE_STEP, build_count_sql, build_quality_columns_sql

# In units of SCORE_STEP: the width of a score band, and of the window on each side of a boundary.
BAND_STEP_COUNT = 5
MIN_RATING_COUNT = 10
_MIN_SHORTFALL = 0.05

SCORE_BANDS_SQL = f"""
    SELECT policy, round(band * {BAND_STEP_COUNT} * {SCORE_STEP}, 2)::DOUBLE AS score_from,
           round((band + 1) * {BAND_STEP_COUNT} * {SCORE_STEP}, 2)::DOUBLE AS score_to,
           tier, {build_count_sql("decisions")} AS decisions, {build_quality_columns_sql()}
    FROM (SELECT *, floor(score_step / {BAND_STEP_COUNT}) AS band
          FROM totals WHERE score_step IS NOT NULL AND estimated_cost_count > 0)
    GROUP BY policy, band, tier"""

# The CTE `scored_totals`. It excludes floors, gates and cache affinity, which do not depend on a boundary.
SCORED_TOTALS_SQL = "SELECT * FROM totals WHERE source IN ('score', 'exploration') AND score_step IS NOT NULL"

# For a policy that is not in the store, a boundary is inferred as the minimum score that selected the next
# tier while all tiers were eligible.
_POLICY_BOUNDARIES_SQL = """
    SELECT policy, tiers[tier_index] AS lower_tier, tiers[tier_index + 1] AS next_tier,
           boundaries[tier_index] AS boundary
    FROM (SELECT *, generate_subscripts(boundaries, 1) AS tier_index FROM policies)
    UNION ALL
    SELECT policy, tier, lead(tier) OVER by_score, lead(tier_min_score) OVER by_score
    FROM (SELECT policy, tier, min(min_score) AS tier_min_score
          FROM (SELECT * FROM scored_totals
                QUALIFY eligible_tier_count = max(eligible_tier_count) OVER (PARTITION BY policy))
          WHERE source = 'score' AND policy NOT IN (SELECT policy FROM policies) GROUP BY policy, tier)
    WINDOW by_score AS (PARTITION BY policy ORDER BY tier_min_score)"""

# Scores can be sparse, so the window extends at least to the nearest score on each side of the boundary.
_IS_BELOW_BOUNDARY = "source = 'score' AND tier = lower_tier AND min_score < boundary"
_WINDOWS_SQL = f"""
    SELECT policy, lower_tier, next_tier, boundary,
           least(round(boundary / {SCORE_STEP}) - {BAND_STEP_COUNT},
                 max(score_step) FILTER ({_IS_BELOW_BOUNDARY})) AS first_step,
           greatest(round(boundary / {SCORE_STEP}) + {BAND_STEP_COUNT - 1},
                    min(score_step) FILTER (tier = next_tier AND min_score >= boundary)) AS last_step
    FROM ({_POLICY_BOUNDARIES_SQL}) JOIN scored_totals USING (policy)
    GROUP BY policy, lower_tier, next_tier, boundary HAVING bool_or({_IS_BELOW_BOUNDARY})"""

_IS_LOWER_TIER_IN_WINDOW = "tier = lower_tier AND min_score < boundary AND score_step >= first_step"
_IS_NEXT_TIER_IN_WINDOW = "tier = next_tier AND score_step BETWEEN first_step AND last_step"
_IS_LOWER_TIER_BELOW_WINDOW = "tier = lower_tier AND score_step < first_step"
_WINDOW_QUALITY_SQL = f"""
    SELECT policy, boundary, lower_tier AS tier, next_tier,
           round(first_step * {SCORE_STEP}, 2)::DOUBLE AS score_from,
           {build_count_sql("decisions", _IS_LOWER_TIER_IN_WINDOW)} AS decisions,
           {build_quality_columns_sql("", _IS_LOWER_TIER_IN_WINDOW)},
           {build_quality_columns_sql("next_", _IS_NEXT_TIER_IN_WINDOW)},
           {build_quality_columns_sql("rest_", _IS_LOWER_TIER_BELOW_WINDOW)}
    FROM ({_WINDOWS_SQL}) JOIN scored_totals USING (policy)
    GROUP BY policy, boundary, lower_tier, next_tier, first_step"""

# The baseline is the next tier within the window or, if that has too few ratings, the rest of the same tier.
BOUNDARIES_SQL = f"""
    SELECT *,
           CASE WHEN rated < {MIN_RATING_COUNT} THEN NULL
                WHEN next_rated >= {MIN_RATING_COUNT} THEN 'next'
                WHEN rest_rated >= {MIN_RATING_COUNT} THEN 'rest' END AS compared_with,
           CASE compared_with WHEN 'next' THEN next_mean_rating WHEN 'rest' THEN rest_mean_rating END
               - mean_rating AS shortfall,
           sqrt(rating_margin ** 2 + CASE compared_with WHEN 'next' THEN next_rating_margin
                                           WHEN 'rest' THEN rest_rating_margin END ** 2) AS shortfall_margin,
           coalesce(shortfall > greatest(shortfall_margin, {_MIN_SHORTFALL}), false) AS failing
    FROM ({_WINDOW_QUALITY_SQL})"""
