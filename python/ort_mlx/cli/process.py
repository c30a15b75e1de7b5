"""Measuring a process's memory, and working in a process or a thread apart."""

import multiprocessing
import re
import resource
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from .console import CommandError

Result = TypeVar("Result")


def peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure starts at the parent's.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _serve(parent: Connection, work: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    # On Ctrl-C the parent ends this process, without a second traceback.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        parent.send((work(*arguments), None))
    except Exception as error:
        parent.send((None, error))


def in_new_process(work: Callable[..., Result], *arguments: Any) -> Result:
    """Keeps memory, budgets and crashes apart from this process."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(sender, work, arguments))
    with receiver:
        with sender:
            child.start()
        try:
            result: Result
            result, error = receiver.recv()
        except EOFError:
            raise CommandError("the process crashed or was killed") from None
        finally:
            child.join()
    if error:
        raise error
    return result


def interruptibly(work: Callable[[], Result]) -> Result:
    """Python hears Ctrl-C only between calls into ONNX Runtime, so another thread makes those."""
    outcome: Future[Result] = Future()

    def serve() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    # The signal may reach any thread, and then wakes no wait in this one.
    while thread.is_alive():
        thread.join(0.1)
    return outcome.result()


def kill_children() -> None:
    for child in multiprocessing.active_children():
        child.kill()
