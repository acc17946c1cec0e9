"""docs/python-reference.md against the package."""

import importlib
import inspect
import runpy

import pytest
from support import ROOT

REFERENCE = runpy.run_path(str(ROOT / "packaging/python/reference.py"))


def test_the_page_is_current():
    is_current = REFERENCE["PAGE"].read_text(encoding="utf-8") == REFERENCE["page"]()
    assert is_current, "run packaging/python/reference.py"


@pytest.mark.parametrize("module", REFERENCE["MODULES"])
def test_every_public_name_has_a_docstring(module):
    """This asks the imported objects, so it also sees what the script's reading of the sources could miss."""
    loaded = importlib.import_module(module)
    found = {module: loaded} | {name: getattr(loaded, name) for name in REFERENCE["public_names"](module)}
    for name, kind in list(found.items()):
        for base in getattr(kind, "__mro__", ()):
            members = vars(base).items() if base.__module__.startswith("kernlet") else ()
            found |= {
                f"{name}.{member}": value
                for member, value in members
                if not member.startswith("_")
                and (inspect.isfunction(value) or isinstance(value, classmethod | property))
            }
    assert [name for name, value in found.items() if not value.__doc__] == []
