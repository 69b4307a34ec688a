"""The entry points that users call in place of JAX's."""
