import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_import_contracts_cover_every_package():
    """import-linter says nothing about a package that it was not told of."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["importlinter"]
    modules = [path.parent.name for path in ROOT.glob("packages/*/src/*/__init__.py")]
    assert sorted(settings["root_packages"]) == sorted(modules)
