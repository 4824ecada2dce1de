"""A pytest plugin with settings for tests that spend their time compiling small programs."""

import functools
import gc
import os
import pathlib
import sys

import jax
from jax._src.interpreters import mlir

# These flags make machine code quickly instead of well.
FLAGS = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))
# The cache shares that code between workers, subprocesses and runs.
for option, value in {
    "jax_compilation_cache_dir": str(pathlib.Path(sys.prefix, "jax_test_cache")),
    "jax_persistent_cache_min_compile_time_secs": 0,
    "jax_traceback_in_locations_limit": 0,
}.items():
    jax.config.update(option, value)
    os.environ[option.upper()] = str(value)
# JAX loads every MLIR dialect again for each program, which takes longer than to lower a small one.
mlir.make_ir_context = functools.cache(mlir.make_ir_context)
# The collector would otherwise walk every imported module, and JAX's caches, again and again.
gc.set_threshold(50_000)
