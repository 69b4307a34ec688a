"""A drop-in `jax.jit` that rolls Python loops back up."""
