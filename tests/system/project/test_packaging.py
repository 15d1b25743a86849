"""The package as it is installed, and the launch scripts."""

import shutil
import sys
from pathlib import Path

from harness import ROOT, run, summary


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
