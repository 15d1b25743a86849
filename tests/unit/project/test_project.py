"""The shape of the code, the package as it is installed, and the launch scripts."""

import ast
import dataclasses
import re
import shutil
import sys
from pathlib import Path

from harness import ROOT, run, summary

from trainer.config.schema import Config, flatten

# From the top down. A layer may import only those that come after it.
LAYERS = [
    *("api", "cli", "doctor", "export", "engine", "runtime", "checkpoint", "loader", "optim", "parallel", "device"),
    *("report", "watch", "models", "tasks", "data", "config", "storage"),
    *("given", "secrecy", "own_code", "launcher", "threads", "deferred", "patching", "compat", "protocols", "errors"),
]
# The layers that do the training itself know no built-in part.
PARTS = ("models", "tasks", "data")


def forbidden_imports(package):
    for path in sorted(set(package.rglob("*.py")) - set(package.glob("__*.py"))):
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        allowed = set(LAYERS[LAYERS.index(layer) :])
        if layer in ("runtime", "checkpoint", "optim", "parallel", "device", "report", "watch"):
            allowed -= set(PARTS)
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else []:
                prefix = f"{'.' * node.level}{node.module}." if isinstance(node, ast.ImportFrom) else ""
                top, below, *_ = f"{prefix}{alias.name}.".split(".")
                uses_hydra = top in ("hydra", "omegaconf") and layer not in ("cli", "runtime", "config")
                if not top or uses_hydra or (top == "trainer" and below not in {*allowed, "__main__"}):
                    yield f"{layer}: {prefix}{alias.name}"


def test_imports_run_one_way():
    assert list(forbidden_imports(ROOT / "trainer")) == []
    planted = {"parallel/a": "import trainer.step.host", "errors": "from trainer import config"}
    planted |= {"loader/deep/a": "def f():\n from ...api import parts", "optim/a": "import hydra"}
    for name, code in planted.items():
        Path("planted", name).parent.mkdir(parents=True, exist_ok=True)
        Path("planted", f"{name}.py").write_text(code)
    assert len(list(forbidden_imports(Path("planted")))) == len(planted)


def test_the_monitor_imports_neither_torch_nor_numpy():
    check = "import sys, trainer.watch.monitor; sys.exit(bool({'torch', 'numpy', 'hydra'} & set(sys.modules)))"
    run([sys.executable, "-c", check]).ok()


def test_the_docs_name_every_key_and_link_only_to_what_exists():
    keys = flatten({key: value for key, value in dataclasses.asdict(Config()).items() if value != {}})
    reference = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in keys if f"`{key}`" not in reference] == []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()))


def copy_of_the_project():
    for name in ("trainer", "configs", "launch"):
        shutil.copytree(ROOT / name, Path("the project", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "the project")
    return Path("the project").absolute()


def test_the_wheel_has_everything_and_runs_elsewhere():
    project = copy_of_the_project()
    pip = [sys.executable, "-m", "pip", "--quiet"]
    run([*pip, "wheel", "--no-deps", "--no-build-isolation", project]).ok()
    run([*pip, "install", "--no-deps", "--target=site", *Path().glob("*.whl")]).ok()
    shutil.rmtree(project)
    for source, installed in (("trainer", "trainer"), ("configs", "trainer/configs")):
        wanted = [path.relative_to(ROOT / source) for path in (ROOT / source).rglob("*.*") if path.suffix != ".pyc"]
        assert all(Path("site", installed, path).exists() for path in wanted)
    main = "import sys, trainer.__main__ as m; assert '/site/' in m.__file__; sys.exit(m.main())"
    run(
        [sys.executable, "-c", main, "train.max_steps=2", "run.dir=a"],
        env={"PYTHONPATH": Path("site").absolute()},
    ).ok()
    assert summary("a")["val"]["count"] == 1000


def test_the_launch_script_redoes_a_failed_or_outdated_install_and_passes_overrides_intact():
    project = copy_of_the_project()
    python = project / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text(
        '#!/bin/sh\nif [ "$3" = install ]; then echo >>installs; [ ! -e offline ]; exit; fi\n'
        f'[ "$2" = pip ] || exec "{sys.executable}" "$@"\n'
    )
    python.chmod(0o755)

    def launch():
        result = run([project / "launch/train.sh", "--cfg", "job", "output=a b [c] 'd' $e"], env={"TRAINER_VENV": None})
        return result, len(Path("installs").read_text())

    Path("offline").touch()
    assert launch()[0].code != 0
    Path("offline").unlink()
    result, installs = launch()
    assert installs == 2 and "output: a b [c] 'd' $e" in result.ok().output
    assert launch()[1] == 2
    with open(project / "pyproject.toml", "a") as file:
        file.write("\n")
    assert launch()[1] == 3
