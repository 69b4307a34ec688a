"""From a jaxpr to a normalised dataflow graph."""
