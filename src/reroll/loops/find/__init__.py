"""Finding the repeats in a dataflow graph."""
