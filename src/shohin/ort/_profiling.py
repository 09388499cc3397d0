"""A session's profile, as the Chrome trace that ONNX Runtime writes."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shohin.model import Model


class Profile:
    """The time of every run, and then each kernel's share of the last one, measured afresh."""

    def __init__(self, prefix: str) -> None:
        self.start = time.time_ns()
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(self.start // 10**9))
        self._path = f"{prefix}_{stamp}_{self.start // 10**6 % 1000:03}.json"
        self._events: list[dict[str, Any]] = []
        self._last: tuple[Model, Mapping[str, Any], int] | None = None

    def run(self, model: Model, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        began = time.time_ns()
        results = model.run(feed)
        self._add("Session", "model_run", began, time.time_ns() - began, {})
        self._last = model, feed, began
        return results

    def _add(self, kind: str, name: str, began: float, length: float, details: object) -> None:
        where = {"pid": os.getpid(), "tid": threading.get_native_id()}
        when = {"ts": round((began - self.start) / 1000), "dur": round(length / 1000)}
        self._events.append(
            {"cat": kind, "name": name, "ph": "X", **where, **when, "args": details}
        )

    def write(self) -> str:
        if self._last is not None:
            model, feed, clock = self._last
            for step in model.profile(feed, repeats=1):
                name = step.origins[0] if step.origins else step.kernel
                details = {"op_name": step.kernel, "nodes": step.origins, "provider": "Shohin"}
                self._add("Node", f"{name}_kernel_time", clock, step.seconds * 1e9, details)
                clock += round(step.seconds * 1e9)
        Path(self._path).write_text(json.dumps(self._events))
        return self._path
