"""Timing functions fairly, phase by phase."""
