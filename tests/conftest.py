import os
import tempfile

import jax

# The environment is inherited by the processes that tests launch.
_cache = tempfile.TemporaryDirectory(prefix="reroll-tests-")
os.environ["REROLL_CACHE_DIR"] = os.path.join(_cache.name, "cache")
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
jax.config.update("jax_num_cpu_devices", 4)
