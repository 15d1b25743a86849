"""The shape of the code, the package as it is installed, and the launch scripts."""

import ast
import dataclasses
import re
import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT, run, summary

from trainer.config import Config, flatten

BASE = {"config", "errors", "protocols", "launcher", "compat"}
BELOW_THE_API = {"engine", "feed", "optim", "distributed", "storage", "report", "watch", "data", "tasks", "job"}
MAY_IMPORT = {
    "cli": {"storage", "job"},
    "commands": {"cli", "api", *BELOW_THE_API},
    "api": BELOW_THE_API,
    "engine": {"feed", "optim", "distributed", "storage", "report", "watch"},
    "feed": {"distributed"},
    "optim": {"distributed"},
    "distributed": {"watch"},
    "report": {"storage"},
    "watch": {"storage"},
    "storage": set(),
    "data": {"storage"},
    "models": {"data"},
    "tasks": {"data"},
}


def imports(package):
    for path in (ROOT / "trainer" / package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (f"{prefix}{alias.name}".split(".") for alias in node.names)


@pytest.mark.parametrize("package", sorted(path.parent.name for path in ROOT.glob("trainer/*/__init__.py")))
def test_imports_run_one_way(package):
    names = list(imports(package))
    assert {name[1] for name in names if name[0] == "trainer"} <= {package, *BASE, *MAY_IMPORT[package]}
    assert package in ("cli", "commands", "api") or not {name[0] for name in names} & {"hydra", "omegaconf"}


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
