"""Seeded damage to IR files."""

import io
import re

import numpy as np

from shohin import ops
from shohin.errors import ShohinError
from shohin.formats import openvino
from shohin.formats.files import ModelFile
from shohin.ir.staging import ValueNeeded

REPLACEMENTS = ["", "0", "1", "-1", "2", "7", "1,1", "0,0", "3,1,2", "9" * 12, "9" * 30, "nan", "?"]
REPLACEMENTS += ["-inf", "1e30", "boolean", "u8", "i32", "f16", "u4", "true", "Const", "Result"]


def mutate(path, chance):
    """Change attributes, a constant's bytes, or the text itself."""
    text, binary = path.read_text(), bytearray(path.with_suffix(".bin").read_bytes())
    for _ in range(chance.choice([1, 1, 2])):
        spot, roll = chance.randrange(len(text)), chance.random()
        values = list(re.finditer(r'="([^"]*)"', text))
        if roll < 0.7 and values:
            data = [
                each
                for each in values
                if text.rfind("<", 0, each.start()) == text.rfind("<data", 0, each.start())
            ]
            value = chance.choice(data if data and roll < 0.6 else values)
            new = chance.choice([chance.choice(REPLACEMENTS), chance.choice(data or values)[1]])
            text = text[: value.start(1)] + new + text[value.end(1) :]
        elif roll < 0.95:
            number = chance.choice([0, 1, -1, 5, -9, 2**31, 2**62, -(2**63)])
            start = 1 + 8 * chance.randrange(len(binary) // 8 + 1)
            binary[start : start + 8] = number.to_bytes(8, "little", signed=True)
        else:
            text = text[:spot] + text[spot + chance.randrange(40) :]
    path.write_text(text)
    path.with_suffix(".bin").write_bytes(binary)


def is_refused_once_mutated(path, arrays, chance):
    """Damage the model, then read, write and lower it. Any error but Shohin's own escapes."""
    mutate(path, chance)
    try:
        source = openvino.read(ModelFile(memoryview(path.read_bytes()), path))
        changes = {name: array + 1e-4 for name, array in source.parameters.items()}
        source.with_tensors(changes).write(lambda suffix: io.BytesIO(), {"key": "value"})
        pairs = zip(source.inputs, [*arrays, *np.zeros((9, 1))], strict=False)
        inputs = [ops.argument(array.shape, spec.dtype) for spec, array in pairs]
        source.lower(inputs, {name: ops.constant(each) for name, each in source.state.items()})
    except ValueNeeded:
        pass
    except ShohinError:
        return True
    return False
