import pytest

from router import TurnoutError
from router.policy.loading import load_policy, revise
from streams.policies.registry import KafkaPolicyRegistry
from streams.settings import Settings


@pytest.fixture
def registry(broker, topic_prefix):
    return KafkaPolicyRegistry(Settings.load(broker=broker, topic_prefix=topic_prefix))


def test_republishing_the_live_policy_adds_no_release(registry):
    releases = [("intent", None), ("structural", None), ("structural", None), ("structural", 5)]
    for preset, canary_percent in releases:
        registry.publish_policy(load_policy(preset), "acme", canary_percent)
    registry.roll_back_policy("acme")
    assert registry.get_live_policy("acme").name == "intent"
    assert "own --policy" in registry.roll_back_policy("acme")
    with pytest.raises(TurnoutError, match="no published policy"):
        registry.roll_back_policy("acme")


@pytest.mark.parametrize(
    ("changes", "tenant", "canary_percent", "expected_fragment"),
    [
        ({"signals": {"x": {"patterns": [r"(a)\1"], "weight": 1}}}, "acme", None, "cannot be compiled"),
        ({}, "acme", 100, "--canary"),
        ({}, "acme", float("nan"), "--canary"),
        ({}, "", None, "tenant"),
    ],
)
def test_invalid_release_is_rejected(changes, tenant, canary_percent, expected_fragment, registry):
    with pytest.raises(TurnoutError, match=expected_fragment):
        registry.publish_policy(revise(load_policy("structural"), **changes), tenant, canary_percent)
    assert registry.read_state().tenants == []


def test_policy_of_the_maximum_size_round_trips(registry):
    tiers = load_policy("structural").to_dict()["tiers"]
    tiers[0]["options"] = {"padding": "x" * 990_000}
    policy = revise(load_policy("structural"), tiers=tiers)
    registry.publish_policy(policy, "default")
    assert registry.get_live_policy("other-tenant") == policy
