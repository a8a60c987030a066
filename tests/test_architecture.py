"""Structural rules: small interfaces, unique class names and acyclic imports."""

import ast
from annotationlib import Format
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib import import_module
from inspect import get_annotations
from pathlib import Path

import pytest

import cmcformula

ROOT = Path(cmcformula.__file__).parent
MAX_PUBLIC_MEMBERS = 20
INTERFACES = (
    "Likelihood",
    "SelectionLoss",
    "FoldScorer",
    "PredictionModel",
    "Fitted",
    "Inference",
    "Diagnostics",
    "SummaryFormatter",
)


@pytest.fixture(scope="module")
def modules():
    """The syntax tree of each module, by its qualified name."""
    trees = {}
    for path in ROOT.rglob("*.py"):
        name = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        trees[name.removesuffix(".__init__")] = ast.parse(path.read_bytes())
    return trees


@pytest.fixture(scope="module")
def classes(modules):
    """The module and definition of each top-level class, by class name."""
    definitions = defaultdict(list)
    for module, tree in modules.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                definitions[node.name].append((module, node))
    return dict(definitions)


@pytest.fixture(scope="module")
def imports(modules):
    """The package's modules that each module imports at run time, including lazily."""
    return {name: set(iterate_imports(tree, modules)) - {name} for name, tree in modules.items()}


def iterate_imports(node, modules):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names if alias.name in modules)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports must be absolute"
        for alias in node.names if node.module in modules else ():
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in modules else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt | ast.excepthandler | ast.match_case):
                yield from iterate_imports(child, modules)


def list_public_members(interface, classes):
    """List the fields, class variables, properties, methods and instance attributes."""
    names = set(dir(interface))
    for base in interface.__mro__:
        names.update(get_annotations(base, format=Format.STRING))
        for _, definition in classes.get(base.__name__, ()):
            names.update(
                node.attr
                for node in ast.walk(definition)
                if isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            )
    return sorted(name for name in names if not name.startswith("_"))


@pytest.mark.parametrize("name", INTERFACES)
def test_interface_has_at_most_20_public_members(name, classes):
    [(module, _)] = classes[name]
    members = list_public_members(getattr(import_module(module), name), classes)
    assert 0 < len(members) <= MAX_PUBLIC_MEMBERS, members


def test_class_names_are_unique(classes):
    duplicates = {
        name: [module for module, _ in definitions]
        for name, definitions in classes.items()
        if len(definitions) > 1
    }
    assert duplicates == {}


def test_module_imports_are_acyclic(imports):
    assert set(TopologicalSorter(imports).static_order()) == imports.keys()


def test_package_imports_are_acyclic(imports):
    def get_package(module):
        return ".".join(module.split(".")[:2])

    graph = defaultdict(set)
    for module, dependencies in imports.items():
        graph[get_package(module)] |= set(map(get_package, dependencies)) - {get_package(module)}
    assert "cmcformula.likelihoods" in graph["cmcformula.models"]
    assert set(TopologicalSorter(graph).static_order()) == graph.keys()
