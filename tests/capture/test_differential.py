"""Generated Python programs leave behind exactly what they do under `jax.jit`.

For a long run: REROLL_FUZZ_EXAMPLES=5000 REROLL_FUZZ_SEED=1 pytest tests/capture/test_differential.py
"""

import os
import runpy
import traceback
import warnings

import jax
import numpy as np
import pytest
from captures import XS, X, described, evaluated
from python_programs import program_text

import reroll
from reroll.tape import primitive

EXAMPLES = int(os.environ.get("REROLL_FUZZ_EXAMPLES", "300"))
FIRST = int(os.environ.get("REROLL_FUZZ_SEED", "0")) * 1_000_000
BATCH = 50


def outcome(path, jit, compiles):
    """What Python saw, and the arrays."""
    module, seen = runpy.run_path(str(path)), []
    program = module["program"]

    def fn(x, xs):
        arrays, identities = [], {}
        result = program(x, xs, lambda *values: seen.append(described(values, arrays, identities)))
        seen.append(described(result, arrays, identities))
        return arrays

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            jitted = jit(fn)
            traced = jitted.trace(X, XS)
        except Exception as error:
            lines = [
                each.lineno
                for each in traceback.extract_tb(error.__traceback__)
                if each.filename == str(path)
            ]
            traced, message = None, str(error).partition("\n")[0]
            seen.append((type(error), message, lines))
    state = program.__globals__
    seen += state["LOG"], state["BOX"].count, state["TABLE"][0, 0]
    seen.append([(each.category, str(each.message), each.lineno) for each in caught])
    return seen, [] if not traced else jitted(X, XS) if compiles else evaluated(traced.jaxpr, [X, XS])


@pytest.mark.parametrize("start", range(0, EXAMPLES, BATCH))
def test_random_programs(start, tmp_path, eagerly, monkeypatch):
    """One in ten is compiled. The others are evaluated, with each tape unrolled."""
    captured = set()
    bind = primitive.run
    for seed in range(FIRST + start, FIRST + start + BATCH):
        path, compiles = tmp_path / f"program_{seed}.py", seed % 10 == 0
        path.write_text(text := program_text(seed))

        def run(*args, seed=seed, compiles=compiles):
            captured.add(seed)
            # As from the primitive, each result is an object of its own, even one that is only passed on.
            return bind(*args) if compiles else jax.tree.map(jax.lax.copy_p.bind, primitive.unrolled(*args))

        monkeypatch.setattr("reroll.capture.assembly.run", run)
        theirs, expected = outcome(path, jax.jit, compiles=False)
        ours, actual = outcome(path, lambda fn: reroll.jit(fn, cache=False), compiles)
        problem = f"program_text({seed}):\n{text[text.index('def program') :]}"
        assert ours == theirs, problem
        for one, other in zip(actual, expected, strict=True):
            np.testing.assert_allclose(
                one, other, rtol=1e-2 if compiles else 1e-5, atol=1e-3 if compiles else 1e-6, err_msg=problem
            )
    assert len(captured) > BATCH / 3
