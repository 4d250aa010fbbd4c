"""The project's tasks. `make` installs nox and calls these; arguments after `--` go to the main tool."""

import hashlib
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["check"]

PACKAGES = sorted(path.parent for path in Path("packages").glob("*/pyproject.toml"))


def install(session: nox.Session, *groups: str, packages: list[Path] = PACKAGES) -> None:
    """Install our packages, editable, and dependency groups, unless nothing has changed since last time."""
    arguments = list(nox.project.dependency_groups(nox.project.load_toml("pyproject.toml"), *groups))
    # All in one call: our names are on no registry, so pip must find each among its own arguments.
    arguments += [word for package in packages for word in ("--editable", str(package))]
    metadata = [(package / "pyproject.toml").read_text(encoding="utf-8") for package in packages]
    digest = hashlib.sha256(repr((arguments, metadata)).encode()).hexdigest()
    stamp = Path(session.virtualenv.location, "installed.sha256")
    if stamp.exists() and stamp.read_text() == digest:
        return
    # Not session.install, which `nox -R` skips without saying so: the stamp would then lie.
    if session.run("python", "-m", "pip", "install", *arguments, silent=True) is not None:
        stamp.write_text(digest)


@nox.session
def check(session: nox.Session) -> None:
    """Style, types, import contracts and the quick tests."""
    install(session, "lint", "test")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy", "--strict", *(str(package / "src") for package in PACKAGES))
    # Its cache goes on reading `from relax import x` as an import of all `relax` after x is added.
    session.run("lint-imports", "--no-cache", "--no-logo")
    session.run("pytest", "--numprocesses", "auto", "--dist", "worksteal", *session.posargs)


@nox.session
def models(session: nox.Session) -> None:
    """The tests on real models, which download and export several gigabytes on first use."""
    install(session, "test", "bench")
    session.run("pytest", "-m", "slow", "tests/models", *session.posargs)


@nox.session
def conformance(session: nox.Session) -> None:
    """All node tests of the onnx package. It writes docs/onnx-coverage.md."""
    install(session, "test")
    session.run("python", "-m", "tests.frontend_onnx.conformance")


@nox.session
def frameworks(session: nox.Session) -> None:
    """The documented recipes for models from JAX and TensorFlow."""
    needed = ("relax-core", "relax-patterns", "relax-frontend-onnx", "target-llvm")
    install(session, "frameworks", packages=[Path("packages", name) for name in needed])
    session.run("pytest", "-m", "slow", "tests/docs/test_recipes.py", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """The race against other runtimes."""
    install(session, "bench")
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session
def demo(session: nox.Session) -> None:
    """Compile a sentence encoder and find similar sentences with it."""
    needed = ("relax-core", "relax-patterns", "relax-frontend-onnx", "target-llvm")
    install(session, "demo", packages=[Path("packages", name) for name in needed])
    session.run("python", "examples/demo.py", *session.posargs)
