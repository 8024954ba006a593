"""Maps features that an earlier release logged to the current definitions."""

from router.events.decision import Features

COMPATIBLE_FEATURE_VERSIONS = (1, 2)


def upgrade_features(numeric: Features) -> None:
    """Set `request_tokens` in place if it is missing. Version 1 logged that value as `input_tokens`."""
    if not numeric.get("request_tokens"):
        numeric["request_tokens"] = numeric["input_tokens"]
