"""qba-gym can live in a vLLM server's environment."""

import subprocess
import sys
from importlib.metadata import requires, version

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def needs_of(package):
    listed = map(Requirement, requires(package))
    return {
        canonicalize_name(need.name): need.specifier
        for need in listed
        if not need.marker or need.marker.evaluate({"extra": ""})
    }


def test_what_vllm_pins_suits_us():
    ours, theirs = needs_of("qba-gym"), needs_of("vllm")
    assert {clause.operator for clauses in ours.values() for clause in clauses} == {">="}
    assert "numba" in (shared := ours.keys() & theirs.keys())
    assert [name for name in shared if version(name) not in ours[name] & theirs[name]] == []


def test_only_the_scheduler_imports_vllm():
    code = (
        "import sys, qba_gym, qba_gym.cli, qba_gym.vllm; qba_gym.recommend; sys.exit('vllm' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
