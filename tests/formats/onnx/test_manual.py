"""docs/onnx.md: its examples, and its operator table, which running this module writes again."""

import inspect
import re
import shlex
from pathlib import Path

import numpy as np
import onnx

from shohin.formats.onnx import operators, registry
from tests.deploy.exports import shohin as command
from tests.formats.onnx.building import reference
from tests.formats.onnx.test_files import network
from tests.support import assert_close

PAGE = Path(__file__).parents[3] / "docs" / "onnx.md"
GENERATED = re.compile(r"(?<=<!-- operators -->\n).*(?=<!-- end -->)", re.DOTALL)


def attributes(name):
    if name in registry.EXPANDED:
        return "all, by the standard's function body"
    found = {each for version in registry.OPERATORS[name] for each in version.attributes}
    return ", ".join(sorted(found))


def table():
    groups = {}
    for name in sorted({*registry.OPERATORS, *registry.EXPANDED}):
        groups.setdefault(attributes(name), []).append(name)
    rows = [f"| {', '.join(names)} | {listed or 'none'} |\n" for listed, names in groups.items()]
    return "".join(["| Operators | Attributes |\n", "|---|---|\n", *rows])


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "net.onnx")
    (expected,) = reference("net.onnx", [np.ones((1, 3, 8, 8), np.float32)])
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    *examples, (_, new_operator) = blocks
    assert new_operator in inspect.getsource(operators.activations)
    names = {}
    for language, text in examples:
        if language == "python":
            exec(text, names)
            assert_close(names.pop("outputs")[0], expected)
        else:
            command(*shlex.split(text, comments=True)[1:])


def test_the_table_is_current():
    assert GENERATED.search(PAGE.read_text()).group() == table(), f"run python -m {__name__}"


def test_every_other_standard_operator_is_named_as_missing():
    missing = PAGE.read_text().partition("## Not supported")[2].partition("\n## ")[0]
    for schema in onnx.defs.get_all_schemas():
        if not schema.domain and schema.since_version <= registry.NEWEST_OPSET:
            supported = schema.name in registry.OPERATORS or schema.name in registry.EXPANDED
            assert supported or schema.name in missing


def test_every_standard_attribute_is_honoured():
    unknown = {
        (schema.name, attribute)
        for schema in onnx.defs.get_all_schemas_with_history()
        if not schema.domain
        and schema.name in registry.OPERATORS
        and schema.since_version <= registry.NEWEST_OPSET
        and onnx.defs.get_schema(schema.name, max(schema.since_version, 7)).since_version
        == schema.since_version
        for attribute in schema.attributes
        if attribute not in registry.find(schema.name, schema.since_version).parameters
    }
    assert all("string" in attribute for _, attribute in unknown), unknown


if __name__ == "__main__":
    PAGE.write_text(GENERATED.sub(table(), PAGE.read_text()))
