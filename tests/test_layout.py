"""The package's own rules: where torch's private names are, and which way imports point."""

import ast
import re
from pathlib import Path

import pytest
from torch import Tensor, nn

import mcdrop

ROOT = Path(mcdrop.__file__).parent
FILES = sorted(path.relative_to(ROOT) for path in ROOT.rglob("*.py"))
LAYERS = ["capture", "run", "graph", "core"]
PRIVATE = {name for name in (*dir(nn.Module()), *dir(Tensor)) if re.match("_[a-z]", name)}


@pytest.mark.parametrize("path", [path for path in FILES if path.name != "private.py"], ids=str)
def test_only_one_file_has_private_names_of_torch(path):
    text = (ROOT / path).read_text()
    attributes = {
        node.attr for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)
    }
    assert not attributes & PRIVATE
    assert not re.findall(r"\b(?:torch|nn)(?:\.\w+)*\._[a-zA-Z]\w*", text)


@pytest.mark.parametrize("path", [path for path in FILES if path.parts[0] in LAYERS], ids=str)
def test_imports_point_down(path):
    from_the_top = rf"^\s*from \.{{{len(path.parts)}}}(\w+)"
    imported = re.findall(from_the_top, (ROOT / path).read_text(), re.MULTILINE)
    assert set(imported) <= set(LAYERS[LAYERS.index(path.parts[0]) :])
