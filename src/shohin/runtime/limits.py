"""What the system lets this process have: the machine's share, less what confines it."""

from __future__ import annotations

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from shohin.errors import MemoryBudgetError

_MACHINE, _MEMBERSHIP, _GROUPS = map(Path, ("/proc/meminfo", "/proc/self/cgroup", "/sys/fs/cgroup"))
_SIZES = Path("/proc/self/statm")  # It starts with the pages of addresses in use.
_SMALL_BYTES = 8 << 20  # Less is not worth reading the limits for.


def _groups(controller: str) -> Iterator[Path]:
    """This process's control groups, of either version, and all that enclose them."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                root = _GROUPS / controller if controllers else _GROUPS
                yield from (root / each for each in (own, *own.parents))


def _setting(path: Path, word: int = 0) -> float:
    """Infinite where the file is absent, or says "max" or -1."""
    try:
        number = int(path.read_text().split()[word])
    except (OSError, ValueError, IndexError):
        return math.inf
    return number if number >= 0 else math.inf


def cores() -> int:
    """A container may see every core and be allowed the time of a few."""
    allowed: float = len(os.sched_getaffinity(0))
    for group in _groups("cpu"):
        for quota, period in (
            (_setting(group / "cpu.max"), _setting(group / "cpu.max", 1)),
            (_setting(group / "cpu.cfs_quota_us"), _setting(group / "cpu.cfs_period_us")),
        ):
            if quota < math.inf:
                allowed = min(allowed, quota / period)
    return max(math.ceil(allowed), 1)


def memory() -> int:
    """The most bytes that this process can hold, counting the swap that it may use."""
    machine = dict(line.split()[:2] for line in _MACHINE.read_text().splitlines())
    main, swap = (float(machine[field]) * 1024 for field in ("MemTotal:", "SwapTotal:"))
    both = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    together: float = min((each for each in both if each >= 0), default=math.inf)
    for group in _groups("memory"):
        main = min(main, _setting(group / "memory.max"), _setting(group / "memory.limit_in_bytes"))
        swap = min(swap, _setting(group / "memory.swap.max"))
        together = min(together, _setting(group / "memory.memsw.limit_in_bytes"))
    return int(min(main + swap, together))


def require(size: int, what: str, advice: str = "") -> None:
    """Refuse what cannot fit. Linux would grant it, and kill the process when it is touched."""
    if size >= _SMALL_BYTES and size > (limit := memory()):
        raise MemoryBudgetError(
            f"{what} needs {size / 2**20:,.0f} MiB, and this process may have "
            f"{limit / 2**20:,.0f} MiB{advice}",
            size,
        )


def require_addresses(size: int, what: str) -> None:
    """For libraries that end the process when an allocation fails, as it can under `ulimit -v`."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit >= 0 and (needed := _setting(_SIZES) * resource.getpagesize() + size) > limit:
        raise MemoryBudgetError(
            f"{what} needs {needed / 2**20:,.0f} MiB of addresses or more, and this process may "
            f"have {limit / 2**20:,.0f} MiB",
            int(needed),
        )


def out_of_memory(what: str, error: MemoryError) -> MemoryBudgetError:
    """For an allocation that failed all the same. NumPy's own errors tell what they asked for."""
    shape, dtype = getattr(error, "shape", (0,)), getattr(error, "dtype", None)
    size = math.prod(shape) * dtype.itemsize if dtype else 0
    asked = f"{size / 2**20:,.0f} MiB more" if size else "more memory"
    return MemoryBudgetError(f"{what} needs {asked}, which the system refused", size)
