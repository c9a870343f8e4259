"""What is built installs outside the checkout, and runs with only its dependencies there."""

import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The source distribution, which everything else is then built from."""
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=ROOT)
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz")


def test_the_source_distribution_holds_what_the_tests_need(unpacked):
    def files(root):
        folders = "modelkit", "tests", "docs", "examples", "benchmarks"
        paths = [path for folder in folders for path in (root / folder).rglob("*")]
        return {p.relative_to(root) for p in paths if p.is_file() and "__pycache__" not in p.parts}

    assert files(unpacked) == files(ROOT)
    assert (unpacked / "Makefile").is_file()
    assert not list(unpacked.glob(".venv*"))


def link_dependencies(requirements, target, seen):
    """Link distributions into `target`, with all that they require. torch is too big to copy."""
    for requirement, extras in requirements:
        marker = requirement.marker
        is_needed = marker is None or any(marker.evaluate({"extra": e}) for e in ("", *extras))
        if is_needed and str(requirement) not in seen:
            seen.add(str(requirement))
            found = metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (target / top).exists():
                    (target / top).symlink_to(found.locate_file(top))
            further = [(Requirement(line), requirement.extras) for line in found.requires or ()]
            link_dependencies(further, target, seen)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_runs_in_a_clean_environment(source, unpacked, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=unpacked)
        (target,) = tmp_path.glob("*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in ["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]:
            run("git", *command, cwd=unpacked)
        target = f"git+{unpacked.as_uri()}"

    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": home}))
    options = "--no-deps", "--no-index", "--no-build-isolation", "--target", site
    run(sys.executable, "-m", "pip", "install", *options, target, cwd=tmp_path)
    (installed,) = metadata.distributions(path=[str(site)])
    link_dependencies([(Requirement(line), ()) for line in installed.requires], site, set())

    readme = ROOT / "README.md"
    assert run(home / "bin/python", "-c", blocks(readme, "python"), cwd=tmp_path) == blocks(
        readme, "text"
    )
    assert (site / "modelkit" / "py.typed").is_file()
    probe = "import importlib.util as u; print(*map(u.find_spec, ['modelkit', 'numpy', 'tests']))"
    assert re.match(
        rf".*{re.escape(str(site))}.* None None$",
        run(home / "bin/python", "-c", probe, cwd=tmp_path),
    )
