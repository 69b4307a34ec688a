"""Times as people read them."""

_UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "us"))


def format_seconds(seconds: float) -> str:
    """`seconds` to three figures, in the unit that suits it."""
    scale, unit = next((item for item in _UNITS if seconds >= item[0] * 0.9995), _UNITS[-1])
    value = seconds / scale
    return f"{value:,.0f} {unit}" if value >= 999.5 else f"{value:.3g} {unit}" if seconds else "0"
