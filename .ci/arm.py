"""Generate the kernels as for NEON, and check that LLVM makes Arm code of each. It runs none on Arm."""

# ruff: noqa: E402

import os
import re
import tempfile

kernels = tempfile.TemporaryDirectory()
os.environ |= {
    "NUMBA_CPU_NAME": "generic",
    "NUMBA_CPU_FEATURES": "",
    "NUMBA_CACHE_DIR": kernels.name,
}

import llvmlite.binding as llvm
import numpy as np
from numba.core import codegen, config

# Our vector code is shaped for NEON, while LLVM is told of no feature that this CPU may lack.
config.CPU_FEATURES = "+neon"
from dkmeans.kernels.codegen import cpu

config.CPU_FEATURES = ""
assert (cpu.LANES, cpu.VECTORS, cpu.INTEGER_BITS) == (4, 4, ())

from dkmeans import GaussianMixture, KMeans

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(features="+neon")
sources, add = [], codegen.CPUCodeLibrary.add_ir_module


def keep(library, module):
    sources.append(str(module))
    add(library, module)


codegen.CPUCodeLibrary.add_ir_module = keep
X = np.random.default_rng(0).normal(size=(12_000, 40)).astype(np.float32)
for k in 8, 2500:  # A scan of every centre, and shortlists with an index.
    model = KMeans(k, random_state=0).fit(X)
    distances = model.transform(X[:1000])
    np.testing.assert_allclose(distances[range(1000), model.labels_[:1000]], distances.min(1), 1e-5)
KMeans(8, init=X[:8], max_iter=3).fit(X).nearest_centers(X, 2)
for kind in "full", "diag":
    GaussianMixture(2, covariance_type=kind, tol=1).fit(X).predict_proba(X)

vectors = [source for source in sources if re.search(r"<\d+ x |atomic", source)]
assert vectors
for source in vectors:
    assert "llvm.x86" not in source
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = arm.triple, str(arm.target_data)
    arm.emit_object(module)
print(f"{len(vectors)} modules with vectors or atomics compile for {arm.triple}")
