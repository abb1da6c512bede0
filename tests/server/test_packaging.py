"""What an install from git gets, on a machine with neither Node nor a compiler."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import nbmem

ROOT = Path(__file__).parents[2]
EXTENSION = "share/jupyter/labextensions/nbmem/"

pytestmark = pytest.mark.xdist_group("packaging")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel's files for the environment's prefix, by their paths there."""
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(command, cwd=ROOT, env={"PATH": str(folder)}, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return {name.partition(".data/data/")[2]: wheel.read(name) for name in wheel.namelist()}


def test_installing_enables_the_sidebar_and_its_routes(installed):
    package = json.loads(installed[EXTENSION + "package.json"])
    config = json.loads(installed["etc/jupyter/jupyter_server_config.d/nbmem.json"])

    assert EXTENSION + package["jupyterlab"]["_build"]["load"] in installed
    assert EXTENSION + "schemas/nbmem/plugin.json" in installed
    assert package["version"] == nbmem.__version__
    assert config["ServerApp"]["jpserver_extensions"] == {"nbmem": True}


def test_each_bundled_library_keeps_its_licence(installed):
    packages = json.loads(installed[EXTENSION + "static/third-party-licenses.json"])["packages"]

    assert "uplot" in [package["name"] for package in packages]
    assert all("Copyright" in package["extractedText"] for package in packages)


def test_the_lock_file_names_no_registry():
    packages = json.loads((ROOT / "labextension/package-lock.json").read_text())["packages"]

    assert [name for name, package in packages.items() if "resolved" in package] == []
