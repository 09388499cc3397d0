"""`shohin prepare`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from shohin.cli import options, paths
from shohin.cli.fit import fit
from shohin.cli.own_files import own_data
from shohin.cli.progress import Bar
from shohin.cli.terminal import say, say_json
from shohin.errors import InputError
from shohin.sizes import format_size
from shohin.specs import Shape

if TYPE_CHECKING:
    from shohin.backend.codegen.target import Target

_BOARD_CORES = 4  # As nearly every board has.
_FOR_RUNNING_TOO = {"threads", "shapes", "precision"}
_FOR_FIT_ALONE = {"epochs", "patience", "new_data", "save_adapter", "overwrite", "report", "state"}
_FOR_FIT_ALONE |= {"checkpoint_every"}


def _target(cpu: str | None) -> Target:
    from shohin.backend.codegen.cpus import CPUS, named_target
    from shohin.backend.codegen.target import host_target

    if cpu is None:
        return host_target()
    for system, known in CPUS.items():
        if cpu in known:
            return named_target(system, cpu)
    listed = ", ".join(name for known in CPUS.values() for name in known)
    raise InputError(f"the processor is {cpu!r}; expected one of {listed}")


@click.command(short_help="Fill a cache, so that a device runs or trains with no compiler.")
@click.option("-o", "--output", type=options.PATH, required=True, metavar="CACHE", help="A folder.")
@click.option("--cpu", metavar="NAME", help="Such as cortex-a53.  [default: this processor]")
def prepare(
    model: Path,
    data: Path | None,
    output: Path,
    cpu: str | None,
    val: str | None,
    labels: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compile MODEL into CACHE, which SHOHIN_CACHE then names on the device.

    It prepares running. With DATA, or any option of fit that changes training, it also prepares
    that fit and its export. The device's data may be other samples of the same shapes and classes.
    With --cpu, --threads is 4 by default.
    """
    from shohin.compiler.client import describe
    from shohin.compiler.entries import preparing
    from shohin.deploy.preparing import prepare_running, prepare_training
    from shohin.runtime.pool import thread_count
    from shohin.specs import Loading
    from shohin.training.trainer import session_of

    paths.check_model_comes_first(model, [data])
    origin = click.get_current_context().get_parameter_source
    given = {name for name in settings if origin(name) != ParameterSource.DEFAULT}
    trains = data is not None or bool(given - _FOR_RUNNING_TOO)
    settings = {name: None if name in _FOR_FIT_ALONE else flag for name, flag in settings.items()}
    target = _target(cpu)
    usual = _BOARD_CORES if cpu else None
    threads = settings["threads"] = thread_count(settings["threads"] or usual)
    prepared: list[str] = []
    sample: dict[str, Shape] = {}
    with Bar("Compiling"), preparing(output, target) as shelf:
        description = describe(model, budgeted=True)
        if trains:
            own = description.training
            if data is None and own is not None and own.training_data is not None:
                data = own_data(model, own.training_data)
                settings["from_scratch"] |= own.restarts
            samples, validation = options.data_and_validation(data, labels, val)
            with options.make_trainer(model, **settings) as trainer:
                sample = prepare_training(session_of(trainer), samples, validation, model.suffix)
            prepared.append("training")
        shapes = sample or options.named_shapes(settings["shapes"], description.inputs)
        loading = Loading(precision=settings.get("precision") or "float32")
        prepare_running(model, loading, threads, shapes)
        prepared.insert(0, "running")
    size = sum(file.stat().st_size for file in shelf.iterdir() if file.is_file())
    if as_json:
        say_json({"cache": str(output), "prepared": prepared, "threads": threads, "bytes": size})
    else:
        what = " and ".join(prepared)
        say(f"Prepared {what} on up to {threads} threads in {output} ({format_size(size)})")
        say("Copy it to the device, and set SHOHIN_CACHE to it there.")


prepare.params = [*(each for each in fit.params if each.name != "output"), *prepare.params]
