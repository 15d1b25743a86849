"""Which part of the package may import which. docs/architecture.md has the picture."""

import ast
import graphlib
import sys
from pathlib import Path

import pytest
from harness import ROOT, run

# Each list runs from the top down, and a package may import only what comes after it.
ABOVE = ["__init__", "spawned", "__main__", "api", "cli", "doctor", "trials", "export"]
CORE = ["training", "inference", "step", "assembly", "runtime", "checkpoint", "state"]
CORE += ["loader", "optim", "parallel", "device", "report", "mirror", "watch"]
BUILT_IN = ["tasks", "models", "data", "text", "images", "audio", "splits", "formats"]
BASE = ["interfaces", "config", "storage", "given", "migrations", "secrecy", "own_code", "launcher", "threads"]
BASE += ["kubernetes"]
BASE += ["deferred", "compat", "protocols", "ambient", "errors"]
# The core and the built-in parts stand side by side, and neither imports the other.
ORDERS = (ABOVE + CORE + BASE, ABOVE + BUILT_IN + BASE)
KNOW_HYDRA = ("cli", "config")


def modules_of(package):
    """Map each module's dotted name to its file."""
    found = {}
    for path in package.rglob("*.py"):
        parts = ("trainer", *path.relative_to(package).with_suffix("").parts)
        found[".".join(parts).removesuffix(".__init__")] = path
    return found


def imports_of(path, modules):
    """Yield the modules that a file imports anywhere, also within functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = "." * node.level + (node.module or "")
            for alias in node.names:
                yield f"{origin}.{alias.name}" if f"{origin}.{alias.name}" in modules else origin


def layer_of(module):
    return [*module.split("."), "__init__"][1]


def is_allowed(importer, imported):
    top = imported.partition(".")[0]
    if top in ("hydra", "omegaconf"):
        return layer_of(importer) in KNOW_HYDRA
    if top != "trainer":
        return bool(top)  # a relative import has no top
    upper, lower = layer_of(importer), layer_of(imported)
    return any(upper in order and lower in order[order.index(upper) :] for order in ORDERS)


def forbidden_imports(package):
    modules = modules_of(package)
    pairs = {(name, imported) for name, path in modules.items() for imported in imports_of(path, modules)}
    return sorted(pair for pair in pairs if not is_allowed(*pair))


def circle_in(package):
    modules = modules_of(package)
    graph = {name: set(imports_of(path, modules)) & modules.keys() for name, path in modules.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def planted(files):
    for name, code in files.items():
        Path("planted", name).parent.mkdir(parents=True, exist_ok=True)
        Path("planted", f"{name}.py").write_text(code)
    return Path("planted")


def test_every_package_has_a_layer():
    assert set(map(layer_of, modules_of(ROOT / "trainer"))) == {*ABOVE, *CORE, *BUILT_IN, *BASE}


def test_imports_run_one_way():
    assert forbidden_imports(ROOT / "trainer") == []


def test_no_files_import_each_other():
    assert circle_in(ROOT / "trainer") is None


@pytest.mark.parametrize(
    ("file", "code"),
    [
        ("parallel/a", "import trainer.step.host"),
        ("assembly/a", "def f():\n from trainer.tasks.dpo import DPO"),
        ("tasks/a", "if TYPE_CHECKING:\n from trainer.loader.base import Loaded"),
        ("loader/deep/a", "from ...api import fit"),
        ("optim/a", "import hydra"),
    ],
)
def test_a_planted_import_is_found(file, code):
    assert len(forbidden_imports(planted({file: code}))) == 1


def test_a_planted_circle_is_found():
    files = {"step/a": "from trainer.step import b", "step/b": "if TYPE_CHECKING:\n from trainer.step.a import A"}
    assert set(circle_in(planted(files))) == {"trainer.step.a", "trainer.step.b"}


def test_every_public_class_says_what_it_is_for():
    silent = [
        f"{name}.{node.name}"
        for name, path in modules_of(ROOT / "trainer").items()
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_") and not ast.get_docstring(node)
    ]
    assert silent == []


def test_the_monitor_imports_neither_torch_nor_numpy():
    check = "import sys, trainer.watch.monitor; sys.exit(bool({'torch', 'numpy', 'hydra'} & set(sys.modules)))"
    run([sys.executable, "-c", check]).ok()
