"""The rules of docs/architecture.md."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import fastdiff
from fastdiff.methods import METHODS
from fastdiff.tasks import TASKS

PACKAGE = Path(fastdiff.__file__).parent
PATHS = {*PACKAGE.rglob("*.py"), *(PACKAGE / "kernels").glob("*.py")}
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PATHS
    if path.parent != PACKAGE or not path.name.startswith("__")
}
LAYERS = [
    ("errors", "files", "progress"),
    ("scans", "kernels"),
    ("ops", "evaluation"),
    ("nets", "diffusion"),
    ("config",),
    ("physics", "methods"),
    *zip(("tasks", "checkpoints", "inference", "training", "api", "cli")),
]
LAYER_INDICES = {package: index for index, packages in enumerate(LAYERS) for package in packages}


def list_imports(tree):
    """Those inside functions and under TYPE_CHECKING count."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0)
            parent = getattr(node, "module", None)
            for alias in node.names:
                candidates = (f"{parent}.{alias.name}", parent) if parent else (alias.name,)
                names = [x.removeprefix("fastdiff.") for x in candidates if x.startswith("fastdiff.")]
                yield from [name for name in names if name in MODULES][:1]


def test_there_is_no_import_cycle():
    graph = {name: set(list_imports(tree)) - {name} for name, tree in MODULES.items()}
    assert len([*TopologicalSorter(graph).static_order()]) == len(MODULES)


def test_imports_point_to_lower_layers():
    for name, tree in MODULES.items():
        package = name.split(".")[0]
        for other in {module.split(".")[0] for module in list_imports(tree)} - {package}:
            index = LAYER_INDICES[other]
            assert index < LAYER_INDICES[package] or index == 0, f"{name} imports {other}"


def test_no_task_is_imported_outside_the_registry():
    task_modules = {x.build.__module__.removeprefix("fastdiff.") for x in TASKS.values()}
    for name, tree in MODULES.items():
        assert name == "tasks" or not task_modules & set(list_imports(tree)), name


def test_only_the_migration_compares_the_name_of_a_task_method_or_recipe():
    names = {*TASKS, *METHODS, *(name for task in TASKS.values() for name in task.recipes)}
    for name, tree in MODULES.items():
        if LAYER_INDICES[name.split(".")[0]] >= LAYER_INDICES["config"] and name != "checkpoints.migration":
            for comparison in (
                node for node in ast.walk(tree) if isinstance(node, ast.Compare | ast.MatchValue)
            ):
                constants = {node.value for node in ast.walk(comparison) if isinstance(node, ast.Constant)}
                assert not constants & names, f"{name}:{comparison.lineno}"
