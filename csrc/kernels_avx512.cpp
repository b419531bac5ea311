// The kernels for AVX-512. Shared headers come before the pragma, so that no code that other CPUs run is affected.
#ifdef __x86_64__
#include <immintrin.h>

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512vl,avx512bw,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512vl,avx512bw,fma")
#endif

#define FASTPOI_LANES 16
#define FASTPOI_NAME "avx512"
#define FASTPOI_TABLE avx512_kernels
#include "cpu/all.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
