"""A broken model ends in an answer or an error: never a crash, a hang or a panic."""

import onnx
import pytest

from differential.isolation import NO_REFERENCE, Child
from differential.mutants import mutant
from differential.survival import NOT_ON_MLX, survives


def check_seeds(seeds):
    never_ran = 0
    with Child() as child:
        for seed, fault in child.faults(survives, seeds, mutant, unanswered=0.05):
            if fault == NOT_ON_MLX:
                never_ran += 1
                continue
            model, feed = mutant(seed)
            pytest.fail(f"seed {seed}: {fault}\n{onnx.printer.to_text(model)}\n{feed}", pytrace=False)
    # ONNX Runtime itself refuses many mutants, and those show nothing about the provider.
    assert never_ran <= 0.45 * len(seeds)


def test_mutants():
    check_seeds(range(500))


@pytest.mark.soak
@pytest.mark.parametrize("first", range(0, 20_000, 4000))
def test_many_mutants(first):
    check_seeds(range(first, first + 4000))


def test_a_crash_is_ours_only_in_our_turn():
    crash = "import os, differential.isolation as i; {}; os.abort()"
    with Child() as child:
        assert child.verdict(exec, crash.format("pass")) == NO_REFERENCE
        assert child.verdict(exec, crash.format("i.our_turn()")) == "crash with SIGABRT"
