import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_from_sdist(folder):
    run("-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel_from_sdist, git_url])
def test_the_demo_runs_when_installed_outside_the_checkout(source, tmp_path):
    site = tmp_path / "site"
    run("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-compile", "--target", site, source(tmp_path))
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run("-c", "import cinnpy.ir; print(cinnpy.ir.__file__)", **options).startswith(str(site))
    assert {path.name.partition("-")[0] for path in site.iterdir()} <= {"cinnpy", "bin"}
    assert "in parallel(" in run("-m", "cinnpy.demo", "50", **options)
    sources = {path.name for path in (ROOT / "backends").rglob("*") if path.suffix in (".ll", ".h", ".cpp")}
    assert sources <= {path.name for path in site.rglob("*")}


def test_import_leaves_the_heavy_libraries_for_later():
    loaded = set(run("-c", "import sys, cinnpy; print(*sys.modules)").split())
    assert loaded.isdisjoint(["networkx", "llvmlite", "islpy", "ml_dtypes", "cuda", "torch", "matplotlib", "tqdm"])
