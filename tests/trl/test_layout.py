"""The modules and packages of `rpo_kernels.trl` import each other without a cycle."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import rpo_kernels.trl


def test_import_graph_has_no_cycle():
    root, dependencies = Path(rpo_kernels.trl.__file__).parent, defaultdict(set)
    for file in root.rglob("*.py"):
        parts = file.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):  # relative to `trl` itself
                names = [node.module] if node.module else [alias.name for alias in node.names]
                dependencies[parts[0]] |= {name.partition(".")[0] for name in names} - {parts[0]}
    order = list(TopologicalSorter(dependencies).static_order())
    assert order.index("reference") < order.index("fused") < order.index("rpo_trainer")
