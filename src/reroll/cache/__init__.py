"""Reuse of compiled programs, within a process and from disk."""
