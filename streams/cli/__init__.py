"""The `turnout` entry point, and the commands that connect to Kafka."""
