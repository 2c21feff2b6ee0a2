"""A child process that runs our functions: to outlive their crashes, to start cold, or to use another version."""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent


class WorkerError(Exception):
    """A call raised, crashed the child, or ran out of time."""


class Worker:
    """The child starts at the first call, and anew after a failed one, since a CUDA error poisons a process.

    It imports gat_sparse from the folder `package`, if that is given.
    """

    def __init__(self, package: Path | None = None, **environment: str) -> None:
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | environment | {"PYTHONPATH": path}
        self.command = [sys.executable, "-u", "-c", f"from {__name__} import serve; serve()", str(package or "")]
        self.child: Any = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, function: Callable[..., Any], *arguments: Any, timeout: float = threading.TIMEOUT_MAX) -> Any:
        if self.child is None:
            self.child = psutil.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self.environment)
        module: Any = sys.modules[function.__module__].__spec__  # has the importable name of __main__ too
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self._kill()

        alarm = threading.Timer(timeout, expire)
        alarm.start()
        try:
            pickle.dump((module.name, function.__name__, arguments), self.child.stdin)
            self.child.stdin.flush()
            error, result = pickle.load(self.child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self.child.wait()
            error = f"timed out after {timeout:.0f} s" if expired.is_set() else f"crashed with status {int(status)}"
        finally:
            alarm.cancel()
            alarm.join()
        if error or expired.is_set():
            self.stop()
        if error:
            raise WorkerError(error)
        return result

    def stop(self) -> None:
        if self.child is not None:
            self._kill()
            self.child.communicate()
            self.child = None

    def _kill(self) -> None:
        """The child's own children go too: compilers and tests would keep the device busy."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*self.child.children(recursive=True), self.child]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def serve() -> None:
    """The child's loop."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what is printed must stay out of the replies
    if package := sys.argv[1]:
        sys.path.insert(0, package)
        importlib.import_module("gat_sparse")
        sys.path.remove(package)
    while requests.peek():
        reply: tuple[str | None, Any]
        try:
            module, function, arguments = pickle.load(requests)
            reply = None, getattr(importlib.import_module(module), function)(*arguments)
        except Exception as error:
            traceback.print_exc()
            reply = f"{type(error).__name__}: {error}".partition("\n")[0], None
        pickle.dump(reply, replies)
        replies.flush()
