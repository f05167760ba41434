import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "autoaccum"
LAYERS = [
    {"__main__"},
    {"cli"},
    {"demo"},
    {"__init__"},
    {"training", "diagnostics", "integrations"},
    {"accumulator"},
    {"step"},
    {"memory"},
    {"errors", "reports"},
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_the_layers():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for module in imports_of(path):
            package, _, rest = module.partition(".")
            other = rest.partition(".")[0] or "__init__"
            if package == "autoaccum" and other != own and depth[other] <= depth[own]:
                upward.append((path.name, module))
    assert upward == []


def test_the_policy_is_plain_arithmetic():
    assert set(imports_of(PACKAGE / "memory/policy.py")) <= sys.stdlib_module_names


def test_importing_loads_nothing_heavy_and_leaves_logging_alone():
    check = """
import logging, sys, torch
before = set(sys.modules)
import autoaccum
heavy = {"torchvision", "sklearn", "matplotlib", "transformers", "torch._dynamo"}
assert not heavy & (set(sys.modules) - before)
assert not torch.cuda.is_initialized() and not logging.root.handlers
"""
    subprocess.run([sys.executable, "-c", check], check=True, cwd=PACKAGE.parent)
