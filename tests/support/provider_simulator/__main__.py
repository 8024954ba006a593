"""Run the provider simulator on 127.0.0.1 until it is terminated."""

import argparse
import threading
from contextlib import suppress

from tests.support.provider_simulator import ProviderSimulator, Reply

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--delay-s", type=float, default=0, help="the latency of every response")
parser.add_argument("--word-count", type=int, help="the length of the default answer")
parser.add_argument("--fast", action="store_true", help="skip body validation and the call log")
arguments = parser.parse_args()

with ProviderSimulator(arguments.port, arguments.delay_s, is_fast=arguments.fast) as simulator:
    if arguments.word_count:
        simulator.default_reply = Reply(text=" ".join(["word"] * arguments.word_count))
    print(simulator.base_url, flush=True)
    with suppress(KeyboardInterrupt):
        threading.Event().wait()
