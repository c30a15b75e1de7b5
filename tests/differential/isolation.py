"""A child process with a cap on memory and time, so that a crash or a hang is a result like any other."""

import multiprocessing
import os
import resource
import signal
import sys

from support.harness import BACKEND

MEMORY_CAP = 2 << 30
# Processor time is what is capped, so that a busy machine fails nothing. A deadlock takes none.
REFERENCE_SECONDS = 1
OUR_SECONDS = 20
DEADLOCK_SECONDS = 300
if BACKEND != "cpu":
    # The host compiles a GPU's kernels, and on CUDA a thread of MLX's spins while the reference runs.
    REFERENCE_SECONDS = 5
    OUR_SECONDS = 200
NO_REFERENCE = "the CPU provider gives no answer"

_in_our_turn = None


def our_turn():
    """In the child: from here on, a crash or a hang is the provider's fault and not the reference's."""
    _in_our_turn.value = True
    signal.setitimer(signal.ITIMER_PROF, OUR_SECONDS)


def _serve(pipe, in_our_turn):
    global _in_our_turn
    _in_our_turn = in_our_turn
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A GPU's driver maps far more than it uses.
    if sys.platform == "linux" and BACKEND == "cpu":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    while True:
        function, arguments = pipe.recv()
        signal.setitimer(signal.ITIMER_PROF, REFERENCE_SECONDS)
        result = function(*arguments)
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send(result)


class Child:
    """Calls functions that return a fault, `NO_REFERENCE` or `None`. It starts anew after a crash."""

    def __init__(self):
        self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.process.kill()
            self.process.join()
        self.process = None

    def verdict(self, function, *arguments):
        if not self.process:
            context = multiprocessing.get_context("spawn")
            (self.pipe, theirs) = context.Pipe()
            self.in_our_turn = context.RawValue("b")
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
            self.process = context.Process(target=_serve, args=(theirs, self.in_our_turn), daemon=True)
            self.process.start()
            theirs.close()
        self.in_our_turn.value = False
        self.pipe.send((function, arguments))
        fault = "hang"
        if self.pipe.poll(DEADLOCK_SECONDS):
            try:
                return self.pipe.recv()
            except EOFError:
                self.process.join()
            code = self.process.exitcode
            assert code < 0 or self.in_our_turn.value, "the tester itself failed"
            if code != -signal.SIGPROF:
                fault = f"crash with {signal.Signals(-code).name if code < 0 else code}"
        self.__exit__()
        return fault if self.in_our_turn.value else NO_REFERENCE

    def faults(self, function, seeds, arguments, unanswered):
        """Each seed with a fault. The reference may leave only the share `unanswered` without a verdict."""
        skipped = 0
        for seed in seeds:
            fault = self.verdict(function, *arguments(seed))
            skipped += fault == NO_REFERENCE
            if fault not in (None, NO_REFERENCE):
                yield seed, fault
        assert skipped <= unanswered * len(seeds)
