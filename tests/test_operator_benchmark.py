"""The operator benchmark covers the operator table, and works."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOMAINS = {"": "", "MICROSOFT": "com.microsoft", "CONTRIB": "com.microsoft", "ML": "ai.onnx.ml"}


def rows():
    """Each row's domain and name, apart from the nodes that only a rewrite can make."""
    for path in (ROOT / "src/ops").rglob("*.rs"):
        for row in re.split(r'\bop\(\s*"', path.read_text())[1:]:
            domain = "".join(re.findall(r'\.domain\("?([\w.]+)"?\)', row))
            if domain != "REWRITTEN":
                yield DOMAINS.get(domain, domain), row.partition('"')[0]


def test_every_row_of_the_operator_table_has_a_case(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from cases import CASES

    assert {(case.domain, case.op) for case in CASES} == set(rows())
    assert len({case.name for case in CASES}) == len(CASES)


@pytest.mark.skipif(sys.platform != "linux", reason="it measures memory through /proc")
def test_chosen_cases_are_measured_and_summed_up():
    command = [sys.executable, ROOT / "bench/operators.py", "^Relu$|BiasAdd"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "\n| Relu | " in output
    assert "no kernel for microsoft.BiasAdd" in output
    assert " of 1 cases " in output
