"""From a checked plan back to JAX operations."""
