"""The parts of `compare.py`: measuring, the table's rows, and the manual's page."""
