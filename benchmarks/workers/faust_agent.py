"""Baseline: routing in an idiomatic Faust agent. The argument `raw` selects Turnout's codec over Faust's."""

import sys
from datetime import UTC, datetime

import faust

from router import Router
from router.events.codec import encode_json, parse_request
from streams.kafka.topics import ConsumerGroups, Topics
from streams.settings import Settings

settings = Settings.load()
use_raw_bytes = "raw" in sys.argv
router = Router(settings.policy)
topics = Topics.of(settings)
app = faust.App(
    ConsumerGroups.from_settings(settings).requests,
    broker=f"kafka://{settings.broker}",
    key_serializer="raw",
    value_serializer="raw" if use_raw_bytes else "json",
    topic_disable_leader=True,
    web_enabled=False,
)
requests_topic = app.topic(topics.requests)
decisions_topic = app.topic(topics.decisions)


@app.agent(requests_topic)
async def route_requests(stream):
    async for event in stream.events():
        if use_raw_bytes:
            received_at = datetime.fromtimestamp(event.message.timestamp, UTC)
            request = parse_request(event.value, str(event.message.offset), received_at)
            decision = encode_json(router.make_decision(request))
        else:
            decision = router.route(event.value)
        await decisions_topic.send(key=event.key, value=decision)


if __name__ == "__main__":
    sys.argv[1:] = ["worker"]
    app.main()
