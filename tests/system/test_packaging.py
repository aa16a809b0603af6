"""Checks of the wheel, the Dockerfile and the Compose file that need no container engine."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ctxrec_service.settings import Settings

ROOT = Path(__file__).parents[2]
SOURCE_DIRECTORIES = ("ctxrec", "service/ctxrec_service", "migrations/ctxrec_migrations")
DOCKERFILE = (ROOT / "Dockerfile").read_text().splitlines()
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def list_package_files(directories):
    return {
        path.relative_to(directory.parent)
        for directory in directories
        for path in directory.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.fixture(scope="module")
def wheel_directory(tmp_path_factory):
    """The unpacked wheel, built from only the files that the Dockerfile copies."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    dockerignore = (ROOT / ".dockerignore").read_text().splitlines()
    for line in DOCKERFILE:
        if line.startswith("COPY ") and "--from" not in line:
            for name in line.split()[1:-1]:
                assert f"!{name}" in dockerignore
                if (ROOT / name).is_dir():
                    ignore = shutil.ignore_patterns("__pycache__")
                    shutil.copytree(ROOT / name, source / name, ignore=ignore)
                else:
                    shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=source, check=True
    )
    [wheel] = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(target)
    return target


def test_wheel_contains_every_source_file_and_migrates_outside_checkout(wheel_directory, tmp_path):
    packages = [path for path in wheel_directory.iterdir() if path.suffix != ".dist-info"]
    assert all(path.name.startswith("ctxrec") for path in packages)
    actual = list_package_files(packages)
    assert actual == list_package_files(ROOT / directory for directory in SOURCE_DIRECTORIES)
    output = subprocess.check_output(
        [sys.executable, "-m", "ctxrec_service", "migrate", "--data-dir", tmp_path],
        cwd=wheel_directory,
        env={"PATH": os.environ["PATH"]},
        text=True,
    )
    assert "up to date" in output


@pytest.mark.parametrize("name", ["api", "worker"])
def test_compose_uses_existing_commands_and_settings(name):
    program, *arguments = SERVICES[name]["command"]
    assert program == "ctxrec"
    subprocess.run([sys.executable, "-m", "ctxrec_service", *arguments, "--help"], check=True)
    settings = {f"CTXREC_{field.upper()}" for field in Settings.model_fields}
    assert SERVICES[name]["environment"].keys() - {"PGPASSWORD"} <= settings


def test_compose_is_safe_by_default():
    required_keys = {"healthcheck", "restart", "stop_grace_period"}
    assert all(required_keys <= service.keys() for service in SERVICES.values())
    assert "ports" not in SERVICES["postgres"]
    assert ":?" in SERVICES["postgres"]["environment"]["POSTGRES_PASSWORD"]
    assert ":?" in SERVICES["api"]["environment"]["CTXREC_API_KEY"]
    assert [line for line in DOCKERFILE if line.startswith("USER ")] == ["USER 10001"]


@pytest.mark.parametrize(
    ("name", "extra_requirements"),
    [
        ("service", []),
        ("embedded", PROJECT["project"]["optional-dependencies"]["embedded"]),
        ("dev", PROJECT["dependency-groups"]["dev"]),
        ("benchmarks", PROJECT["dependency-groups"]["benchmarks"]),
    ],
)
def test_pins_satisfy_pyproject_requirements(name, extra_requirements):
    """After changing a dependency, run `make pins`."""
    lines = (ROOT / "requirements" / f"{name}.txt").read_text().splitlines()
    pins = {pin.name: str(pin.specifier) for pin in map(Requirement, lines)}
    assert all(version.startswith("==") for version in pins.values())
    for requirement in map(Requirement, [*PROJECT["project"]["dependencies"], *extra_requirements]):
        assert pins[canonicalize_name(requirement.name)].removeprefix("==") in requirement.specifier
