"""`python -m benchmarks [TABLE [MODEL...]]` prints the tables of the docs; by default, all."""

import sys

from benchmarks import growth, processes, speed

TABLES = {
    "inference": speed.inference,
    "training": speed.training,
    "small": speed.small,
    "scaling": speed.scaling,
    "startup": processes.startup,
    "memory": processes.memory,
    "growth": growth.growth,
}

if __name__ == "__main__":
    chosen, names = sys.argv[1:2] or TABLES, sys.argv[2:]
    for table in chosen:
        if table not in TABLES:
            sys.exit(f"no table {table!r}: expected one of {', '.join(TABLES)}")
        TABLES[table](*([names] if names else []))
