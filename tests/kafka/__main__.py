"""Run the test broker in the foreground. Its data is deleted on exit."""

import argparse
import contextlib
import signal
import sys
import tempfile

from tests.kafka import jars
from tests.kafka.cluster import Cluster
from tests.support.processes import is_listening


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.kafka", description=__doc__)
    parser.add_argument("--port", type=int, default=9092)
    port = parser.parse_args().port
    if not jars.is_available():
        sys.exit("error: Apache Kafka requires Java 25 or newer, and Maven 3.10 or newer to download it")
    if is_listening(port):
        sys.exit(f"error: port {port} is in use; pass an unused port with --port")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"Starting Apache Kafka {jars.KAFKA_VERSION}...", file=sys.stderr)
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="turnout-kafka-") as directory,
        Cluster(directory, port=port) as cluster,
    ):
        print(f"Listening on {cluster.address}. Ctrl-C stops it and deletes its data.", flush=True)
        [node] = cluster.nodes
        sys.exit(f"error: Kafka exited with status {node.wait(timeout_s=None)}:\n{node.log_tail}")


if __name__ == "__main__":
    main()
