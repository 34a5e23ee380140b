"""Reads a class's source, to tell where `self.training` switches dropout and nothing else.

Sampling is the eval computation with dropout on, so those tests must pass and all others fail.
"""

import ast
import copy
import functools
import inspect
import sys
import textwrap
import types
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple, cast

import torch
from torch import nn

DROPOUTS = nn.modules.dropout._DropoutNd
# Their flag switches dropout, and fast paths that would skip it.
_OWN = (nn.MultiheadAttention, nn.RNNBase, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_FUNCTIONS = {name for space in (torch, nn.functional) for name in dir(space) if "dropout" in name}


class Switch:
    """A `training` flag that is true on some lines of source only."""

    def __init__(self, lines: set[tuple[str, int]]) -> None:
        self._lines = lines

    def __bool__(self) -> bool:
        frame = sys._getframe(1)
        return (frame.f_code.co_filename, frame.f_lineno) in self._lines


class Role(NamedTuple):
    training: bool | Switch
    """The module's flag while sampling."""
    forced: bool
    """Whether its dropout calls count even if they are told that it is not training."""


def _methods(kind: type) -> Iterator[types.FunctionType]:
    """Those that a forward can reach through `self`."""
    wanted, seen = ["forward"], set()
    for name in wanted:
        for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
            method = vars(base).get(name)
            method = inspect.unwrap(method) if type(method) is types.FunctionType else None
            if inspect.isfunction(method) and method not in seen:
                seen.add(method)
                wanted += _names(method.__code__)
                yield method


def _names(code: types.CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for nested in inner for name in _names(nested))]


def names_in(module: nn.Module) -> frozenset[str]:
    """The names in its forward, its methods, and the functions that they call by name."""
    return _names_in(cast(type, type(module)))


@functools.lru_cache(maxsize=1024)
def _names_in(kind: type) -> frozenset[str]:
    functions, names = list(_methods(kind)), set[str]()
    for function in functions:
        own = _names(function.__code__)
        names.update(own)
        for helper in map(function.__globals__.get, own):
            if (
                inspect.isfunction(helper)
                and helper not in functions
                and not helper.__module__.startswith("torch.")
            ):
                functions.append(helper)
    return frozenset(names)


def may_drop(module: nn.Module) -> bool:
    """Whether its own forward might drop, leaving its children aside. It errs towards yes."""
    if isinstance(module, DROPOUTS):
        return bool(module.p)
    if isinstance(module, torch.jit.ScriptModule):
        return "Dropout" in module.original_name or "dropout(" in getattr(module, "code", "")
    if isinstance(rate := getattr(module, "dropout", None), Real):
        return bool(rate)
    names = names_in(module)
    if "scaled_dot_product_attention" in names:
        return any(
            "drop" in name and isinstance(value, float) and value
            for name, value in vars(module).items()
        )
    return any(not hasattr(module, name) for name in names & _FUNCTIONS)


class _WithoutDropout(ast.NodeTransformer):
    def __init__(self, layers: frozenset[str]) -> None:
        self.names = layers | _FUNCTIONS

    def drops(self, node: ast.AST) -> bool:
        called = getattr(node, "func", None)
        return getattr(called, "attr", getattr(called, "id", None)) in self.names

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        return node.args[0] if self.drops(node) and node.args else node

    def text(self, branch: list[Any]) -> list[str]:
        """Its statements, less those that do nothing once dropout is gone."""
        lines = [ast.unparse(self.visit(copy.deepcopy(node))) for node in branch]
        return [line for line in lines if line.partition(" = ")[0] != line.partition(" = ")[2]]

    def is_guard(self, node: ast.If | ast.IfExp, parent: ast.AST) -> bool:
        if isinstance(node, ast.IfExp):
            branches = [node.body, node.orelse]
            if any(isinstance(branch, ast.Constant) and branch.value == 0 for branch in branches):
                words = f"{getattr(parent, 'arg', '')} {ast.unparse(node)}"
                return "dropout" in words or any(f".{name}." in words for name in self.names)
            return self.text(branches[:1]) == self.text(branches[1:])
        siblings = getattr(parent, "body", [])
        rest = siblings[siblings.index(node) + 1 :] if node in siblings else []
        first, second = (
            branch if branch and isinstance(branch[-1], ast.Return) else branch + rest
            for branch in (node.body, node.orelse)
        )
        return self.text(first) == self.text(second)


def _uses(method: types.FunctionType, reader: _WithoutDropout) -> Iterator[tuple[str, int]]:
    """Each reading of the flag, as a guard, an argument to dropout or another, with its line."""
    lines, first = inspect.getsourcelines(method)
    tree = ast.parse(textwrap.dedent("".join(lines)))
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    for use in parents:
        if isinstance(use, ast.Attribute) and ast.unparse(use) == "self.training":
            node: ast.AST = use
            while isinstance(parents[node], ast.BoolOp | ast.UnaryOp | ast.keyword):
                node = parents[node]
            user, kind = parents[node], "other"
            if reader.drops(user):
                kind = "argument"
            elif isinstance(user, ast.If | ast.IfExp) and reader.is_guard(user, parents[user]):
                kind = "guard"
            yield kind, first + use.lineno - 1


@functools.lru_cache(maxsize=1024)
def _role(kind: type, layers: frozenset[str]) -> Role:
    reader = _WithoutDropout(layers)
    methods = [method for method in _methods(kind) if "training" in _names(method.__code__)]
    try:
        uses = [
            (use, (method.__code__.co_filename, line))
            for method in methods
            for use, line in _uses(method, reader)
        ]
    except (OSError, SyntaxError):  # it has no source
        return Role(False, True)
    if not uses:
        return Role(False, not _names_in(kind) & _FUNCTIONS or "training" in _names_in(kind))
    if all(use != "other" for use, _ in uses):
        return Role(True, False)
    lines = {line for use, line in uses if use != "other"}
    return Role(Switch(lines) if any(use == "guard" for use, _ in uses) else False, True)


def role_of(module: nn.Module) -> Role:
    if isinstance(module, (DROPOUTS, *_OWN)) and type(module).forward.__module__.startswith(
        "torch."
    ):
        return Role(True, False)
    layers = [name for name, child in module._modules.items() if isinstance(child, DROPOUTS)]
    return _role(cast(type, type(module)), frozenset(layers))
