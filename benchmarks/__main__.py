"""`python -m benchmarks [TABLE [MODEL...]]` prints the tables of the docs; by default, all."""

import importlib
import subprocess
import sys

# Each table's module. They are imported late, since one measures memory.
TABLES = {
    "inference": "speed",
    "training": "speed",
    "int8": "precision",
    "bfloat16": "precision",
    "bfloat16_training": "precision",
    "arm": "arm",
    "small": "speed",
    "scaling": "speed",
    "callers": "speed",
    "shapes": "shapes",
    "first_calls": "shapes",
    "onnx_decoder": "decoder",
    "generating": "language",
    "language_accuracy": "language",
    "language_tuning": "language",
    "language_memory": "language",
    "forests": "forests",
    "quantizing": "quantizing",
    "startup": "processes",
    "memory": "memory",
    "growth": "growth",
    "jobs": "jobs.table",
}

if __name__ == "__main__":
    if len(sys.argv) < 2:  # One table may lack its peer or its files, and the rest still run.
        command = [sys.executable, "-m", "benchmarks"]
        if failed := [table for table in TABLES if subprocess.call([*command, table])]:
            sys.exit(f"these tables failed: {', '.join(failed)}")
    for table in sys.argv[1:2]:
        if table not in TABLES:
            sys.exit(f"no table {table!r}: expected one of {', '.join(TABLES)}")
        measure = getattr(importlib.import_module(f"benchmarks.{TABLES[table]}"), table)
        measure(*([sys.argv[2:]] if sys.argv[2:] else []))
