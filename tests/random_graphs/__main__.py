"""Tries more seeds than the tests do, and shrinks each failure.

python -m tests.random_graphs FIRST COUNT
"""

import multiprocessing
import sys
import traceback

from shohin.ir.control import If, Scan, While
from tests.random_graphs.builder import random_case
from tests.random_graphs.judge import shrink
from tests.random_graphs.running import problem, settings


def _attempt(case, setting, results):
    try:
        results.send(problem(case, setting))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        results.send(f"{place.name}:{place.lineno}: {error!r}")


def isolated_problem(case, setting):
    """In a child process, since wrong machine code may crash or hang."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=_attempt, args=(case, setting, sender)
    )
    child.start()
    child.join(120)
    child.kill()
    return receiver.recv() if receiver.poll() else f"the process ended with {child.exitcode}"


def show(graph, indent="  "):
    for node in graph.nodes:
        operation = node.operation
        if isinstance(operation, If | Scan | While):
            print(f"{indent}{list(node.outputs)} = {type(operation).__name__}{list(node.inputs)}")
            for region in vars(operation).values():
                if isinstance(region, type(graph)):
                    print(f"{indent}  region of {list(region.inputs)}")
                    show(region, indent + "    ")
        elif node.inputs:
            print(f"{indent}{list(node.outputs)} = {operation}{list(node.inputs)}")
    print(f"{indent}-> {list(graph.outputs)} {dict(graph.updates) or ''}")


def main(first, count):
    seen, failures = set(), 0
    for seed in range(first, first + count):
        case = random_case(seed)
        for setting in settings(seed):
            if found := isolated_problem(case, setting):
                failures += 1
                print(f"seed {seed} {setting}: {found}", flush=True)
                place = found.split()[0]
                if place not in seen or ":" not in place:
                    seen.add(place)
                    show(shrink(case, lambda each, at=setting: isolated_problem(each, at)).graph)
                break
    print(f"{failures} of {count} seeds failed")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
