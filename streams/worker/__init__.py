"""The worker process: consumes batches from Kafka, passes them to stages, and commits offsets."""
