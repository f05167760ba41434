import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "autoaccum"
CODE_MAP = (PACKAGE.parent / "docs/internals.md").read_text()
FILES = sorted(PACKAGE.rglob("*.py"))
LAYERS = [
    *({name} for name in ("__main__", "cli", "demo", "__init__")),
    {"trainer", "diagnostics", "integrations"},
    *({name} for name in ("accumulator", "unsupported", "state", "step")),
    {"side_effects"},
    {"search", "messages"},
    *({name} for name in ("whole_batch", "predict", "evaluate", "accumulate", "attempt")),
    {"loss", "model", "layers", "lazy", "grads"},  # The next test checks that these have no circle.
    *({name} for name in ("distributed", "rollback", "facts")),
    {"batch", "memory"},
    {"_torch", "interrupts", "types"},
]


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            folder = PACKAGE.parent / node.module.replace(".", "/")
            for alias in node.names:
                is_module = (folder / f"{alias.name}.py").exists()
                yield f"{node.module}.{alias.name}" if is_module else node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_the_layers():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    upward = []
    for path in FILES:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for module in imports_of(path):
            package, _, rest = module.partition(".")
            other = rest.partition(".")[0] or "__init__"
            if package == "autoaccum" and depth[other] < depth[own]:
                upward.append((path.name, module))
    assert upward == []


def test_no_file_imports_one_that_imports_it():
    files = {module_of(path): set(imports_of(path)) for path in FILES}
    order = graphlib.TopologicalSorter(files).static_order()  # Raises if there is a cycle.
    assert set(files) <= set(order)


def test_the_accumulators_clients_touch_nothing_private():
    touched = [
        (path.name, node.attr)
        for path in FILES
        if path.relative_to(PACKAGE).parts[0] in ("trainer", "diagnostics.py", "integrations")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and re.match("_(?!_)", node.attr)
        if re.search(r"[aA]ccumulator|budget|strategy|reader", ast.unparse(node.value))
    ]
    assert touched == []


def test_only_the_strategies_know_each_other():
    concrete = {"autoaccum.distributed.ddp", "autoaccum.distributed.fsdp"}
    knowing = [p for p in FILES if p.parent.name != "distributed" and concrete & set(imports_of(p))]
    assert knowing == []


def test_the_code_map_names_every_folder_and_only_files_that_exist():
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", CODE_MAP))
    assert [n for n in named if not ((PACKAGE / n).exists() or (PACKAGE.parent / n).exists())] == []
    assert {f"{path.parent.name}/" for path in PACKAGE.glob("*/__init__.py")} <= named
    assert {path.name for path in PACKAGE.glob("*.py") if path.name[:2] != "__"} <= named


def test_importing_loads_nothing_heavy_and_leaves_logging_alone():
    check = """
import logging, sys, torch
before = set(sys.modules)
import autoaccum
heavy = {"torchvision", "sklearn", "matplotlib", "transformers", "torch._dynamo"}
heavy |= {"torch_geometric", "torchdata"}
assert not heavy & (set(sys.modules) - before)
assert not torch.cuda.is_initialized() and not logging.root.handlers
"""
    subprocess.run([sys.executable, "-c", check], check=True, cwd=PACKAGE.parent)
