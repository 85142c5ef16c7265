"""The package's layers."""

import ast
import collections
import re
from pathlib import Path

import jaxscm as scm

PACKAGE = Path(scm.__file__).parent
SOURCES = {path: ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
# Each part may import from itself and from the rows before its own.
LAYERS = [
    ["_core", "_version"],
    ["activations", "schedules"],
    ["averages"],
    ["inputs"],
    ["rules"],
    ["model", "methods", "losses", "optimizers"],
    ["flow", "terms"],
    ["solver"],
    ["curves"],
    ["results"],
    ["objectives"],
    [
        *("analysis", "simulation", "scatter", "design", "sweeps", "equilibrium"),
        *("saad_solla", "trainable"),
    ],
    ["plot", "comparison"],
    ["__init__"],
    ["cli"],
    ["__main__"],
]
ROW = {part: row for row, parts in enumerate(LAYERS) for part in parts}


def imported_parts(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "A relative import would escape this test."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, part, *_ = f"{prefix}{alias.name}.__init__".split(".")
                if package == "jaxscm":
                    yield part if part in ROW else "__init__"


def test_imports_run_one_way():
    edges = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), part)
        for path, tree in SOURCES.items()
        for part in imported_parts(tree)
    }
    assert ("curves", "model") in edges
    assert {(a, b) for a, b in edges if a != b and ROW[b] >= ROW[a]} == set()
    assert ("simulation", "averages") not in edges


def imported_modules(module, seen):
    """All of our modules that importing this one runs, but for the top package itself."""
    path = PACKAGE.parent.joinpath(*module.split("."))
    tree = SOURCES.get(path.with_suffix(".py")) or SOURCES.get(path / "__init__.py")
    if tree is not None and module not in seen and module != "jaxscm":
        seen.add(module)
        imported_modules(module.rpartition(".")[0], seen)
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                for name in (node.module, *(f"{node.module}.{x.name}" for x in node.names)):
                    imported_modules(name, seen)
    return seen


def test_the_solver_knows_nothing_of_the_model():
    seen = set()
    for path in (PACKAGE / "solver").glob("[a-z]*.py"):
        imported_modules(f"jaxscm.solver.{path.stem}", seen)
    assert "jaxscm.flow.base" in seen
    assert {module.split(".")[1] for module in seen} == {"_core", "schedules", "flow", "solver"}


def test_private_names_of_libraries_stand_in_one_file():
    private = re.compile(r"jax\._src|diffrax\._|equinox\.internal|\._loop\b|xla_cpu_|xla_metadata")
    found = [path.name for path in SOURCES if private.search(path.read_text("utf-8"))]
    assert found == ["internals.py"]


def test_one_name_has_one_class():
    nodes = (node for tree in SOURCES.values() for node in tree.body)
    counts = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert counts["Scenario"] == 1
    # Users know these two by their modules, as `activations.sign` and `optimizers.sign`.
    assert {name: count for name, count in counts.items() if count > 1} == {"sign": 2}
