from router.features.versions import upgrade_features
from tests.support.policies import get_router


def test_version_1_input_tokens_become_request_tokens():
    current = get_router("default").route("1042,7.31,88\n" * 50)["features"]
    logged = current | {"version": 1, "input_tokens": current["request_tokens"], "request_tokens": None}
    upgrade_features(logged)
    assert logged["request_tokens"] == current["request_tokens"]
    upgrade_features(current)
    assert current["request_tokens"] < current["input_tokens"]
