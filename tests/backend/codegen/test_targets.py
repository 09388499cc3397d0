"""What the kernel says of a processor, against what qemu's models of them have."""

import platform
import subprocess

import pytest

from shohin.backend.codegen.cpus import named_target, support_test
from shohin.backend.codegen.target import arm_features
from tests.emulation import toolchain

NAMES = {"cortex-a53": "cortex-a53", "cortex-a76": "cortex-a76", "max": "neoverse-n2"}


@pytest.mark.skipif(platform.machine() == "aarch64", reason="only an emulator can be any processor")
def test_arm_capabilities(tmp_path):
    targets = [named_target("aarch64-linux", name) for name in NAMES.values()]
    numbers = [
        "getauxval(AT_HWCAP)",
        "getauxval(AT_HWCAP2)",
        *(support_test(t)[1] for t in targets),
    ]
    prints = "".join(f'printf("%lu ", (unsigned long)({each}));' for each in numbers)
    source = f"#include <stdio.h>\n#include <sys/auxv.h>\nint main(void) {{ {prints} }}"
    command = [*toolchain("aarch64")[0], "-xc", "-", "-o", tmp_path / "ask"]
    subprocess.run(command, input=source, text=True, check=True)
    for number, cpu in enumerate(NAMES):
        output = subprocess.check_output([*toolchain("aarch64", cpu)[1], tmp_path / "ask"])
        first, second, *supported = map(int, output.split())
        assert arm_features({16: first, 26: second}.get) == targets[number].features
        assert supported == [each <= number for each in range(len(targets))]
