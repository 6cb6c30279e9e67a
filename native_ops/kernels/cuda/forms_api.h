/* Which form a CUDA kernel would take on the current device. Nothing is launched. */
#pragma once

#include "kernels/cuda/api.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Whether the LSTM and its gradient both keep their weights in shared memory. Returns null, or why it failed. */
const char* rtf_cuda_lstm_is_persistent(int32_t units, int32_t float_type, bool* is_persistent);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
