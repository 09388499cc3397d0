"""Imports point down the table of docs/architecture.md."""

import ast
from pathlib import Path

import shohin

ROOMS = [
    {"__init__", "cli", "demo", "flower", "litert", "onnx_backend", "ort"},
    {"deploy", "quantizing"},
    {"training"},
    {"language"},
    {"model", "data"},
    {"compiler"},
    {"formats", "backend"},
    {"transforms"},
    {"losses"},
    {"ops"},
    {"ir"},
    {"boundary"},
    {"runtime", "checking"},
    {"replacing", "sizes", "tensorfile", "text"},
    {"errors", "forking", "specs"},
]
LEVELS = {room: level for level, rooms in enumerate(ROOMS) for room in rooms}


def imports():
    """(importer, imported), each as the parts of its name below `shohin`."""
    root = Path(shohin.__file__).parent
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names = [f"{node.module}.{each.name}" for each in node.names]
            for name in names:
                yield path.relative_to(root).with_suffix("").parts, name.split(".")


def test_imports_point_down():
    for importer, (package, *rest) in imports():
        if package == "shohin" and rest[:1] != [importer[0]] and LEVELS[importer[0]] > 0:
            assert LEVELS.get(rest[0], 0) > LEVELS[importer[0]], (importer, rest)


def test_formats_do_not_import_each_other():
    formats = {each.name for each in (Path(shohin.__file__).parent / "formats").iterdir()}
    for importer, name in imports():
        if importer[0] == "formats" and len(importer) > 2 and name[:2] == ["shohin", "formats"]:
            assert name[2] == importer[1] or name[2] not in formats, (importer, name)


def test_only_codegen_imports_llvm():
    assert {each[:2] for each, name in imports() if name[0] == "llvmlite"} == {
        ("backend", "codegen")
    }
