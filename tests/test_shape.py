"""The rules of docs/architecture.md that import-linter cannot state."""

import ast
import graphlib
import re

import grimp

from drbench_datasets.protocols import PROTOCOLS
from support import REPOSITORY

SOURCE = [file for folder in ("benchmark", "datasets", "methods") for file in (REPOSITORY / folder).rglob("*.py")]


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("drbench", "drbench_datasets", "drbench_methods", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCE)


def test_only_the_protocols_compare_a_protocols_name():
    def compares(node):
        text = ast.unparse(node) if isinstance(node, ast.Compare) else ""
        return "protocol" in text and any(repr(name) in text for name in PROTOCOLS)

    assert compares(ast.parse('spec.protocol in ("dg", "esdg")', mode="eval").body)
    assert [file.name for file in SOURCE if any(map(compares, ast.walk(ast.parse(file.read_text()))))] == []


def test_only_migrate_knows_of_old_formats():
    old = re.compile(
        r"formats? [12]\b|earlier release|older summary|asked\.json|requested\.json|val_qwk", re.IGNORECASE
    )
    assert [file.name for file in SOURCE if old.search(file.read_text())] == ["migrate.py"]
