// The kernels for AVX2. Shared headers come before the pragma, so that no code that other CPUs run is affected.
#ifdef __x86_64__
#include <immintrin.h>

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define FASTPOI_LANES 8
#define FASTPOI_NAME "avx2"
#define FASTPOI_TABLE avx2_kernels
#include "cpu/all.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
