"""Child process control, port reservation and polling for tests."""

import os
import random
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from filelock import FileLock

_PORT_LOCK_DIRECTORY = Path(tempfile.gettempdir()) / f"turnout-ports-{os.getuid()}"
_port_locks = []


def wait_until(condition, description="the condition", timeout_s=120, interval_s=0.1):
    """Poll `condition` and return its first truthy result, or raise TimeoutError.

    The default `timeout_s` is long because it only has to end a test that has already failed.
    """
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout_s} s waiting for {description}")
        time.sleep(interval_s)
    return result


def is_listening(port):
    with socket.socket() as client_socket:
        return client_socket.connect_ex(("127.0.0.1", port)) == 0


def reserve_port():
    """Return an unused port, locked against other test processes until this process exits.

    The port is below the ephemeral range, so no client socket can bind it while its server restarts.
    """
    while True:
        port = random.SystemRandom().randrange(12_000, 32_000)
        lock = FileLock(_PORT_LOCK_DIRECTORY / str(port), blocking=False, thread_local=False)
        with socket.socket() as server_socket:
            try:
                server_socket.bind(("127.0.0.1", port))
                _port_locks.append(lock.acquire())
            except OSError:
                continue
        return port


class Process:
    """A restartable child process. Every run appends its stdout and stderr to `log_file`."""

    def __init__(self, command, log_file, env=None, cwd=None):
        self.command = command
        self.log_file = Path(log_file)
        self.env = env
        self.cwd = cwd
        self._child = None

    def start(self):
        with self.log_file.open("ab") as log:
            self._child = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.env, cwd=self.cwd
            )
        return self

    @property
    def pid(self):
        return self._child.pid

    @property
    def is_running(self):
        return self._child is not None and self._child.poll() is None

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    @property
    def log_tail(self):
        """The last 4,000 characters of the log, for assertion messages."""
        return self.log[-4000:]

    @property
    def last_log_line(self):
        return self.log.splitlines()[-1]

    @property
    def peak_memory(self):
        """Peak resident set size in bytes on Linux; the current resident set size elsewhere."""
        if not psutil.LINUX:
            return psutil.Process(self.pid).memory_info().rss
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    def wait(self, timeout_s=120):
        """Return the exit status, which is -N if signal N terminated the process."""
        return self._child.wait(timeout_s)

    def stop(self, timeout_s=120):
        """Send SIGTERM and return the exit status."""
        self._child.terminate()
        return self.wait(timeout_s)

    def kill(self):
        if self.is_running:
            self._child.kill()
            self._child.wait()

    def send_signal(self, signal_number):
        self._child.send_signal(signal_number)

    def suspend(self):
        self.send_signal(signal.SIGSTOP)

    def resume(self):
        self.send_signal(signal.SIGCONT)

    def wait_until(self, condition, description="the condition", timeout_s=120):
        """Poll `condition` like `wait_until`, but fail immediately, with the log, if the process exits."""

        def check_condition():
            # Sampled first: the process may satisfy `condition` and then exit.
            was_running = self.is_running
            result = condition()
            assert result or was_running, (
                f"exited with status {self.wait()} while waiting for {description}:\n{self.log_tail}"
            )
            return result

        return wait_until(check_condition, f"{description} (see {self.log_file})", timeout_s)
