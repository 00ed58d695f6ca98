"""What keeps the packages apart, beyond the order of their imports."""

import ast
import re
from collections import defaultdict

from conftest import ROOT

PACKAGE = ROOT / "qba_gym"
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
SB3S = {"_options", "_seeds"}  # of its VecEnv, and by chance also names of ours


def test_no_private_name_is_used_across_packages():
    defined, used = defaultdict(set), set()
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[node.name].add(path.parts[0])
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                defined[getattr(node, "id", None) or node.attr].add(path.parts[0])
            elif isinstance(node, ast.Attribute | ast.alias):
                used.add((getattr(node, "attr", None) or node.name, path))
    ours = {(name, path) for name, path in used if re.match("_[^_]", name) and name in defined.keys() - SB3S}
    assert len(ours) > 100
    assert [(name, path) for name, path in ours if path.parts[0] not in defined[name]] == []


def test_only_the_engine_reads_a_simulations_records():
    reads = {
        path.parts[0]
        for path in TREES
        if re.search(r"\bsims?\.\w|engine\.state import .*\b(TRAFFIC|REPLICA)", (PACKAGE / path).read_text())
    }
    assert reads == {"engine"}
