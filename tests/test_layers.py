import ast
from pathlib import Path

import pyro_invariance

LAYERS = [
    "rows",
    "inputs",
    "report",
    "stats",
    "penalties",
    "scm",
    "storage",
    "training",
    "estimators",
    "evaluation",
    "zoo",
]
ROOT = Path(pyro_invariance.__file__).parent


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_every_package_is_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(LAYERS)


def test_imports_point_downwards_and_take_nothing_private():
    for height, layer in enumerate(LAYERS):
        allowed = tuple(f"pyro_invariance.{lower}." for lower in LAYERS[: height + 1])
        for path in (ROOT / layer).rglob("*.py"):
            own = [name for name in imports(path) if name.startswith(("pyro_invariance", "."))]
            assert [name for name in own if not name.startswith(allowed) or "._" in name] == [], path
