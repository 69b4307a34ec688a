"""Measuring one contender on one case, in a process of its own with an empty cache."""

import multiprocessing
import os
import resource
import runpy
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import jax
import numpy as np

import reroll

# Each process is forked from one that has imported JAX and done nothing else, which saves a second.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["jax", "reroll"])


@dataclass(frozen=True)
class Job:
    case: Path
    contender: str  # "jax", "reroll", "hand", or "trace" for tracing alone
    timeout: int  # seconds for the first call
    scale: float = 1
    memory_limit: str | None = None


@dataclass(frozen=True)
class Figures:
    first: float | None = None  # seconds; the timeout, if it timed out
    run: float | None = None
    peak: int | None = None  # bytes
    leaves: list | None = None  # the result, unless it is not comparable with the program's
    timed_out: bool = False
    error: str | None = None
    missing: str | None = None  # a library that the case needs


def measure(job):
    receiver, sender = PROCESSES.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as cache, receiver:
        process = PROCESSES.Process(target=_report, args=(job, cache, sender), daemon=True)
        process.start()
        sender.close()
        try:
            return receiver.recv()
        except EOFError:
            process.join()
            if process.exitcode == -signal.SIGALRM:
                return Figures(first=job.timeout, timed_out=True)
            return Figures(error=f"exit status {process.exitcode}")
        finally:
            process.join()


def _report(job, cache, sender):
    os.environ["REROLL_CACHE_DIR"] = cache
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        sender.send(_contend(job))
    except ModuleNotFoundError as error:
        sender.send(Figures(missing=error.name))


def _contend(job):
    jax.jit(lambda x: -x)(0.0)  # the backend starts before any clock does
    case = runpy.run_path(str(job.case))
    build = case.get("by_hand" if job.contender == "hand" else "program")
    if build is None:
        return Figures()
    fn, args = jax.block_until_ready(build(max(2, round(job.scale * case["SIZE"]))))
    if job.contender == "trace":
        return Figures(first=_timed(jax.make_jaxpr(fn), args)[0])

    compiled = reroll.jit(fn, memory_limit=job.memory_limit) if job.contender == "reroll" else jax.jit(fn)
    signal.alarm(job.timeout)  # ends the process even inside XLA, where Python's handlers cannot run
    first, result = _timed(compiled, args)
    signal.alarm(0)
    is_comparable = job.contender != "hand" or case.get("SAME_RESULTS", True)
    return Figures(
        first=first,
        run=_steady(compiled, args),
        peak=1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        leaves=list(map(np.asarray, jax.tree.leaves(result))) if is_comparable else None,
    )


def _timed(fn, args):
    start = perf_counter()
    result = jax.block_until_ready(fn(*args))
    return perf_counter() - start, result


def _steady(fn, args):
    """The quickest of the calls that fit in a second. A machine's speed wanders over shorter spans."""
    runs, end = [], perf_counter() + 1
    while perf_counter() < end:
        runs.append(_timed(fn, args)[0])
    return min(runs)
