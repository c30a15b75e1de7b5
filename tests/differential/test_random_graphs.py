"""Random graphs give the CPU provider's answer on every device. A failure prints a minimal model."""

import pytest

from differential.case import compare, mismatch, shrink
from differential.generate import compare_seed, generate
from differential.isolation import Child
from support.harness import UNOPTIMIZED, cpu_session


def check_seeds(seeds):
    with Child() as child:
        for seed, found in child.faults(compare_seed, seeds, lambda seed: [seed], unanswered=0.02):
            case, fault = shrink(generate(seed), found, lambda smaller: child.verdict(compare, smaller))
            pytest.fail(f"seed {seed}: {fault}\n{case}", pytrace=False)


def test_random_graphs():
    check_seeds(range(300))


@pytest.mark.soak
@pytest.mark.parametrize("first", range(0, 20_000, 2000))
def test_many_random_graphs(first):
    check_seeds(range(first, first + 2000))


def test_a_failure_shrinks_to_the_node_at_fault():
    def verdict(case):
        return "fault" if any(node.op == "Concat" for node in case.nodes) else None

    case = next(case for case in map(generate, range(200)) if verdict(case) and len(case.nodes) > 8)
    small, _ = shrink(case, "fault", verdict)
    assert ([node.op for node in small.nodes], len(small.runs)) == (["Concat"], 1)
    assert "Concat" in str(small)


def test_a_wrong_element_is_seen():
    case = next(case for case in map(generate, range(200)) if case.outputs[0].arrays[1].size)
    assert mismatch(case, lambda: cpu_session(case.model(), UNOPTIMIZED)) is None
    wanted = case.outputs[0].arrays[1]
    wanted.flat[0] = not wanted.flat[0]
    assert mismatch(case, lambda: cpu_session(case.model(), UNOPTIMIZED)).startswith("feed 1")
