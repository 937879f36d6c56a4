"""Vector width and tile shape for the CPU that Numba compiles for."""

import platform

from numba.core import codegen, config

_CHOSEN = vars(config)["CPU_FEATURES"]
_FEATURES = set((codegen.get_host_cpu_features() if _CHOSEN is None else _CHOSEN).split(","))

#: float32 values in a vector register.
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
#: float64 values in a vector register.
DOUBLES = LANES // 2
#: 32-bit words in a cache line.
LINE = 16
# Every 64-bit Arm CPU has NEON, though LLVM lists it only where /proc/cpuinfo does.
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
_REGISTERS = 32 if _IS_ARM or "+avx512f" in _FEATURES else 16

# A scan holds VECTORS x PANEL running sums in registers: TILE rows against PANEL centres.
VECTORS = 4 if _REGISTERS == 32 else 2
PANEL = 4
TILE = LANES * VECTORS

#: Whether the CPU has one-instruction int8 and int16 dot products.
VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in _FEATURES
#: Whether its vectors are those of AVX2, where each of these takes two instructions.
AVX2 = LANES == 8 and "+avx2" in _FEATURES
#: The integer types, in bits, whose dot products beat float32.
INTEGER_BITS = (16, 8) if VNNI or AVX2 else ()
