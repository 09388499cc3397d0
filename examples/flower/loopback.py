"""Runs a Flower app on this machine, with a real SuperLink and SuperNodes on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAMS = Path(sys.executable).parent
PATIENCE = 600  # Seconds.


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _settings(values):
    return " ".join(f"{key}={json.dumps(value)}" for key, value in values.items())


@contextlib.contextmanager
def _serving(program, flags, home, environment):
    """Yields its port once it listens, and in the end stops it and all that it started."""
    port = _free_port()
    command = [PROGRAMS / program, "--insecure", "--host=127.0.0.1", f"--port={port}", *flags]
    log = home / f"{program}-{port}.log"
    with log.open("w") as output:
        own_home = {**environment, "FLWR_HOME": str(home / str(port))}
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=own_home, start_new_session=True
        )
    try:
        deadline = time.monotonic() + PATIENCE
        while True:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{program} did not start:\n{log.read_text()}")
            time.sleep(0.2)
        yield port
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_app(folder, node_configs, run_config=None):
    """Start a SuperNode for each of `node_configs`, run the app, and return the server's log."""
    environment = {
        **os.environ,
        "PATH": f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}",
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "no_proxy": "127.0.0.1",
    }
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        home = Path(name)
        flags = ["--disable-runtime-dependency-installation"]
        port = stack.enter_context(_serving("flower-superlink", flags, home, environment))
        for config in node_configs:
            flags = [f"--superlink=127.0.0.1:{port}", f"--node-config={_settings(config)}"]
            stack.enter_context(_serving("flower-supernode", flags, home, environment))
        (home / "config.toml").write_text(
            '[superlink]\ndefault = "loopback"\n\n'
            f'[superlink.loopback]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
        )
        flags = [f"--run-config={_settings(run_config)}"] if run_config else []
        return subprocess.check_output(
            [PROGRAMS / "flwr", "run", folder, "loopback", "--stream", *flags],
            env={**environment, "FLWR_HOME": name},
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE,
        )
