// The kernels for any CPU: SSE2 on x86-64, NEON on Arm.
#include "kernels.h"

#define FASTPOI_LANES 4
#define FASTPOI_NAME "baseline"
#define FASTPOI_TABLE baseline_kernels
#include "cpu/all.h"
