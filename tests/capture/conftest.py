import pytest

from reroll.capture import aftermath, attempt, interpreter, loops, sites


@pytest.fixture
def eagerly(monkeypatch):
    """Capture loops of a few steps, which plain JAX is quick to check."""
    monkeypatch.setattr(sites, "FEWEST_STEPS", 4)
    monkeypatch.setattr(sites, "_FEWEST_IN_NEST", 4)
    monkeypatch.setattr(attempt, "FEWEST_STEPS", 1)
    monkeypatch.setattr(attempt, "FEWEST_EQUATIONS", 1)
    monkeypatch.setattr(attempt, "_FEWEST_SEGMENTS", 48)
    monkeypatch.setattr(interpreter, "_FEWEST_TRIPS", 4)
    monkeypatch.setattr(loops, "_FEWEST_SIZES", 8)
    monkeypatch.setattr(aftermath, "_MOST_ODD", 2)
