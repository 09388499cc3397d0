"""How the time to load and compile grows with the size of the graph."""

import tempfile
from pathlib import Path

from benchmarks import processes
from benchmarks.tables import header, row
from tests import networks

# The processor time of all threads, with the imports left out.
_SCRIPT = """
import sys, time, numpy as np, shohin, shohin.compiler.building, shohin.backend.codegen.llvm
import shohin.formats.onnx.model, shohin.training.trainer as trainer
trainer.ModelHandle = lambda *arguments, isolated, opened=trainer.ModelHandle: opened(*arguments)
start = time.process_time()
if sys.argv[2] == "run":
    model = shohin.load(sys.argv[1])
    model.run(np.ones(model.inputs[0].shape, np.float32))
else:
    shohin.Trainer(sys.argv[1]).plan
print(time.process_time() - start)
"""


def deep(nodes):
    """Residual convolutions, one after another."""
    return networks.classifier(depth=nodes // 3, side=8, width=8)


def wide(nodes):
    """Dense layers side by side, all alive until one concatenation."""
    names = [f"r{number}" for number in range(nodes // 2)]
    layers = " ".join(f"c{each} = MatMul(x, w{each}) {each} = Relu(c{each})" for each in names)
    last = f"joined = Concat<axis = 1>({', '.join(names)}) y = MatMul(joined, dense)"
    shapes = {f"w{each}": (8, 4) for each in names} | {"dense": (4 * len(names), 6)}
    head = "net (float[1, 8] x) => (float[1, 6] y)"
    return networks.model_bytes(f"{head} {{ {layers} {last} }}", **shapes)


def growth(names=("deep", "wide")):
    header("Graph", "To", "Nodes", "Seconds", "Milliseconds a node")
    for name in names:
        for purpose, sizes in (("run", (300, 3000, 30000)), ("train", (300, 3000))):
            for nodes in sizes:
                with tempfile.TemporaryDirectory() as folder:
                    path = Path(folder, "net.onnx")
                    path.write_bytes({"deep": deep, "wide": wide}[name](nodes))
                    _, seconds = processes.run_script(_SCRIPT, folder, path, purpose)
                row(name, purpose, f"{nodes:,}", f"{seconds:.2f}", f"{1000 * seconds / nodes:.2f}")
