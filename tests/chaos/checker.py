"""Check a Snapshot against the invariants in docs/guarantees.md. Each rule yields its violations."""

from collections import Counter, defaultdict

from tests.chaos.snapshot import OUTCOME_VALUE_COLUMNS
from tests.chaos.traffic import Disposition


class InvariantError(AssertionError):
    """`rules` is the set of rule functions that found a violation."""

    def __init__(self, violations_by_rule):
        self.rules = set(violations_by_rule)
        super().__init__(
            "; ".join(
                f"{rule.__name__}: {len(violations)} violations, e.g. {violations[:3]}"
                for rule, violations in violations_by_rule.items()
            )
        )


def check_invariants(snapshot, rules):
    violations_by_rule = {rule: violations for rule in rules if (violations := list(rule(snapshot)))}
    if violations_by_rule:
        raise InvariantError(violations_by_rule)


def find_unprocessed_records(snapshot):
    """Yield the position of each record whose output is not durable."""
    processed_positions = snapshot.dead_lettered_positions | snapshot.routed_positions
    stored_outcomes = dict(snapshot.outcome_rows)
    stored_ids = set(snapshot.stored_decision_ids)
    for record in snapshot.sent_records:
        if record.outcome:
            row = stored_outcomes.get(_get_outcome_key(record.outcome))
            if row is None or any(row[column] is None for column in _get_outcome_values(record.outcome)):
                yield record.position
        elif Disposition.IGNORED not in record.disposition and record.position not in processed_positions:
            yield record.position
    for decision in snapshot.decisions:
        if decision.decision_id not in stored_ids:
            yield decision.position


def find_premature_commits(snapshot):
    """No offset is committed before its record's output is durable."""
    yield from filter(snapshot.is_committed, find_unprocessed_records(snapshot))


def find_unexpected_dispositions(snapshot):
    """A record is routed or dead-lettered only if its `disposition` allows that."""
    routed_positions = snapshot.routed_positions
    for record in snapshot.sent_records:
        if record.position in routed_positions and Disposition.PROCESSED not in record.disposition:
            yield record
        if (
            record.position in snapshot.dead_lettered_positions
            and Disposition.DEAD_LETTERED not in record.disposition
        ):
            yield record


def find_duplicate_rows(snapshot):
    row_counts = Counter([*snapshot.stored_decision_ids, *(key for key, _ in snapshot.outcome_rows)])
    yield from (key for key, row_count in row_counts.items() if row_count > 1)


def find_orphan_rows(snapshot):
    """Every stored decision is in the decisions topic."""
    yield from set(snapshot.stored_decision_ids) - {decision.decision_id for decision in snapshot.decisions}


def find_inconsistent_duplicates(snapshot):
    """A redelivered request gets the same `decision_id`, and under the same policy the same bytes."""
    first_ids = {}
    first_digests = {}
    for decision in snapshot.decisions:
        expected_id = first_ids.setdefault(decision.origin, decision.decision_id)
        expected_digest = first_digests.setdefault((decision.origin, decision.policy), decision.digest)
        if decision.decision_id != expected_id or decision.digest != expected_digest:
            yield decision


def find_key_order_violations(snapshot):
    """A decision has its request's key. Ignoring duplicates, a key's decisions are in request order."""
    request_keys = {record.position: record.key for record in snapshot.sent_records}
    seen_origins = set()
    last_origins = {}
    for decision in snapshot.decisions:
        if decision.key != request_keys.get(decision.origin, decision.key):
            yield decision
        if decision.key is not None and decision.origin not in seen_origins:
            seen_origins.add(decision.origin)
            ordering_scope = (decision.key, decision.origin.partition, decision.position.partition)
            if last_origins.get(ordering_scope, decision.origin) > decision.origin:
                yield decision
            last_origins[ordering_scope] = decision.origin


def find_key_partition_changes(snapshot):
    """All decisions with the same key are in the same partition."""
    partition_by_key = {}
    for decision in snapshot.decisions:
        partition = decision.position.partition
        if decision.key is not None and partition_by_key.setdefault(decision.key, partition) != partition:
            yield decision


def find_outcome_merge_errors(snapshot):
    """Outcome parts are merged field by field, and the latest record timestamp takes precedence."""
    expected_rows = defaultdict(lambda: dict.fromkeys(OUTCOME_VALUE_COLUMNS))
    for record in sorted(
        snapshot.sent_records, key=lambda record: (record.timestamp_ms, record.position.offset)
    ):
        if record.outcome:
            expected_rows[_get_outcome_key(record.outcome)].update(_get_outcome_values(record.outcome))
    actual_rows = dict(snapshot.outcome_rows)
    for key, expected in expected_rows.items():
        if actual_rows.get(key) != expected:
            yield key, expected, actual_rows.get(key)


def find_lagging_partitions(snapshot):
    for topic, end_offsets in snapshot.end_offsets.items():
        for partition, end_offset in end_offsets.items():
            if snapshot.committed_offsets[topic].get(partition, 0) != end_offset:
                yield topic, partition


# These hold at all times, including during a fault.
SAFETY_RULES = (
    find_premature_commits,
    find_unexpected_dispositions,
    find_duplicate_rows,
    find_inconsistent_duplicates,
    find_key_order_violations,
)
# These hold after the workers have consumed all input and stopped.
FINAL_STATE_RULES = (
    *SAFETY_RULES,
    find_unprocessed_records,
    find_orphan_rows,
    find_key_partition_changes,
    find_outcome_merge_errors,
    find_lagging_partitions,
)


def _get_outcome_key(part):
    """The generator omits a rating's `attempt` only if its decision has one attempt."""
    return part["decision_id"], part["model"], part.get("attempt") or 1, bool(part.get("shadow"))


def _get_outcome_values(part):
    return {column: part[column] for column in OUTCOME_VALUE_COLUMNS if part.get(column) is not None}
