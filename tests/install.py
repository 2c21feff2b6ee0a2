"""Installs the last commit from a wheel and from git, runs the demo outside the checkout, and uninstalls it.

`python -m tests.install PYTHON...` does so on top of each interpreter's packages, none of which may change.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

URL = f"git+{Path(__file__).resolve().parent.parent.as_uri()}"


def run(folder, *command):
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def check(base, folder):
    run(folder, base, "-m", "venv", "--without-pip", "env")
    python, where = folder / "env/bin/python", "import sysconfig; print(sysconfig.get_path('purelib'))"
    packages = Path(run(folder, python, "-c", where).strip())
    (packages / "base.pth").write_text(
        run(folder, base, "-c", where), encoding="utf-8"
    )  # without its editable installs
    pip, before = (python, "-m", "pip", "--quiet"), sorted(packages.rglob("*"))

    run(folder, *pip, "wheel", "--no-deps", URL)
    for source in (next(folder.glob("*.whl")), URL):
        plan = json.loads(run(folder, *pip, "install", "--dry-run", "--report=-", source))["install"]
        assert [package["metadata"]["name"] for package in plan] in ([], ["gat_sparse"]), plan
        run(folder, *pip, "install", "--force-reinstall", "--no-deps", source)
        assert run(folder, python, "-c", "import gat_sparse; print(gat_sparse.__file__)").startswith(str(packages))
        print(run(folder, python, "-m", "gat_sparse.info"), run(folder, python, "-m", "gat_sparse"), flush=True)
        run(folder, *pip, "uninstall", "--yes", "gat_sparse")
        assert sorted(packages.rglob("*")) == before


if __name__ == "__main__":
    for interpreter in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            check(Path(interpreter).absolute(), Path(scratch).resolve())
