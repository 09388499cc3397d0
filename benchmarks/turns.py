"""Timing contenders by turns, so that a noisy machine slows them all alike.

Each lives in its own process, where its threads and their affinities touch nobody else's. It is
stopped between its turns, so that its spinning threads take no time from the others.
"""

import multiprocessing
import os
import signal
import statistics
import time

import numpy as np

ROUNDS = 11
TURN_SECONDS = 0.05  # Or one call, after one that is not timed.


def _serve(pipe, make, arguments):
    call = make(*arguments)
    pipe.send(np.asarray(call()))
    while pipe.recv():
        call()
        times, end = [], time.perf_counter() + TURN_SECONDS
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times))


def race(contenders, tolerance=1e-4, results=None):
    """Each one's median seconds for a call, and the first one's largest relative error.

    A contender is (function, arguments), where the function makes the call to be timed. The
    second one's first result is the reference, and all must agree with it. They are kept in
    `results`, if that is given.
    """
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, {}
    results = {} if results is None else results
    for name, (make, arguments) in contenders.items():
        pipes[name], theirs = context.Pipe()
        processes[name] = context.Process(
            target=_serve, args=(theirs, make, arguments), daemon=True
        )
        processes[name].start()
        theirs.close()
        results[name] = pipes[name].recv().astype(np.float64).ravel()
    reference = list(results.values())[1]
    errors = {name: np.abs(each - reference).max() for name, each in results.items()}
    largest = np.abs(reference).max()
    if wrong := [name for name, error in errors.items() if not error <= tolerance * largest]:
        raise SystemExit(f"{wrong} disagree with the reference: {errors}, of {largest}")
    times = {name: [] for name in contenders}
    try:
        for _ in range(ROUNDS):
            for name, pipe in pipes.items():
                for other, process in processes.items():
                    os.kill(process.pid, signal.SIGCONT if other == name else signal.SIGSTOP)
                pipe.send(True)
                times[name].append(pipe.recv())
    finally:
        for process in processes.values():
            process.kill()
    medians = {name: statistics.median(each) for name, each in times.items()}
    return medians, float(next(iter(errors.values())) / largest)
