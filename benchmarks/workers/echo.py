"""The minimal baseline: aiokafka copies each request to the decisions topic, with acks=all."""

import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from streams.kafka.topics import ConsumerGroups, Topics
from streams.settings import Settings


async def echo_requests(settings):
    topics = Topics.of(settings)
    consumer = AIOKafkaConsumer(
        topics.requests,
        bootstrap_servers=settings.broker,
        group_id=ConsumerGroups.from_settings(settings).requests,
        auto_offset_reset="earliest",
    )
    producer = AIOKafkaProducer(bootstrap_servers=settings.broker, enable_idempotence=True)
    async with consumer, producer:
        async for record in consumer:
            await producer.send(topics.decisions, record.value, record.key)


if __name__ == "__main__":
    uvloop.run(echo_requests(Settings.load()))
