"""The entry point of the demo's worker: the CLI, terminated when its standard input closes.

A killed demo therefore leaves no orphaned worker.
"""

import os
import signal
import threading

from streams.cli.main import main


def _terminate_on_stdin_close() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_terminate_on_stdin_close, daemon=True).start()
    main()
