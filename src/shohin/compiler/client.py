"""`compile`: answers a job from the cache and, failing that, here or in a child process."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from typing import cast

from shohin.backend.codegen.processors import has_llvm
from shohin.backend.codegen.target import Target, host_target
from shohin.compiler.bundles import Bundle, Description
from shohin.compiler.entries import Question, prepared_target
from shohin.compiler.identity import ModelHandle, ModelLike
from shohin.compiler.jobs import Answer, Budget, Describe, Export, Job
from shohin.errors import InputError, UnsupportedError
from shohin.forking import no_fork
from shohin.runtime import cache
from shohin.sizes import MEBIBYTE, format_size

_log = logging.getLogger("shohin")


def compile(
    model: ModelHandle,
    job: Job[Answer],
    target: Target | None = None,
    budget: Budget | None = None,
    make_room: Callable[[], None] = lambda: None,
) -> Answer:
    """The answer, for this processor unless `target` names another.

    Its footprint is within the budget, or MemoryBudgetError is raised. `make_room` is called
    before a compiler starts, so that the caller can give up memory for it.
    """
    target = target or prepared_target() or host_target()
    question = Question(model, job, target, budget)
    found = [] if isinstance(job, Export) else _cached(model, job, budget, question)
    if found:
        return found[0]
    if job.needs_code and not _has_llvm():
        taken = format_size(budget.total - budget.room) if budget else ""
        raise UnsupportedError(
            f"the cache, {cache.location()}, has nothing for this model with these shapes and "
            f"options on this processor{f' that fits beside the {taken} in use' * bool(budget)}, "
            "and llvmlite is not installed to compile it. Fill the cache with `shohin prepare`, "
            "given the same options and this version of Shohin, or install llvmlite"
            + "".join(
                f". {shelf} is not used, since it is another user's or others may write to it"
                for shelf in cache.distrusted()
            )
        )
    cache.cache_folder()  # Raises if there is nowhere to write.
    make_room()
    answer = _build(model, job, target, budget)
    kept = isinstance(job, Export) or question.keep(answer)
    if not kept and cache.cache_folder().name.startswith(cache.PREPARED):
        raise InputError(f"cannot write to {cache.cache_folder()}: is the disk full?")
    return answer


def _has_llvm() -> bool:
    with no_fork():
        return has_llvm()


def _describes(description: Description, model: ModelHandle) -> bool:
    """A file of the same contents may have other companions, which it may find by its name."""
    named_alike = description.name == (model.path and model.path.name)
    return not description.companions or (named_alike and model.has(description.companions))


def _cached(
    model: ModelHandle, job: Job[Answer], budget: Budget | None, question: Question
) -> list[Answer]:
    """A list of the answer that will do, or an empty one."""
    with_fewer_threads = []
    for earlier, answer in question.answers():
        if not job.accepts(earlier, answer):
            continue
        if isinstance(answer, Description) and not _describes(answer, model):
            continue
        if isinstance(answer, Bundle) and job.needs_code:
            if budget and not budget.holds(answer):
                continue
            if earlier.threads < job.threads:
                with_fewer_threads.append((earlier.threads, answer))
                continue
        return [cast("Answer", answer)]
    if not with_fewer_threads or _has_llvm():
        return []
    threads, answer = max(with_fewer_threads, key=lambda pair: pair[0])
    _log.warning(
        "the cache was prepared with --threads %d, so not all of %d are used", threads, job.threads
    )
    return [cast("Answer", answer)]


def _build(model: ModelHandle, job: Job[Answer], target: Target, budget: Budget | None) -> Answer:
    at_path, isolated = model.is_at_path(), model.isolated
    if isolated is None:
        isolated = len(model.contents) >= MEBIBYTE or "shohin.compiler.building" not in sys.modules
    if not isolated:
        with no_fork():
            from shohin.compiler.building import Builder
            from shohin.formats.files import ModelFile

            if model.builder is None:
                model.builder = Builder(ModelFile(model.contents, model.path, model.loading))
            try:
                return model.builder.answer(job, target, budget)
            finally:
                model.release()
    with no_fork():
        from shohin.compiler.child import answer_in_children
    answer, peak = answer_in_children(model, at_path, job, target, budget)
    model.compile_peak = peak = max(model.compile_peak or 0, peak)
    if budget and peak > budget.total and not model.warned:
        model.warned = True
        _log.warning(
            "compiling took %s, which is more than the budget of %s. Later starts find the result "
            "in the cache and keep the budget; `shohin prepare` fills a cache ahead of time, on "
            "this machine or another",
            format_size(peak),
            format_size(budget.total),
        )
    return cast("Answer", answer)


def described(model: ModelHandle, with_classes: bool = False) -> Description:
    """This comes before any other job, since their keys cover the files that it finds."""
    description = compile(model, Describe(with_classes))
    model.companions = description.companions
    return description


def describe(model: ModelLike, budgeted: bool = False) -> Description:
    """Under a budget, even parsing the model is left to a child process."""
    return described(ModelHandle(model, isolated=budgeted or None), with_classes=True)
