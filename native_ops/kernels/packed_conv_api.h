/* The C ABI of the convolution with a packed filter. The rules of api.h hold. */
#pragma once

#include "kernels/training_api.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* A convolution over time alone, without dilation. It ignores what lies outside of a sequence. */
typedef struct {
  int64_t batch, channels, out_channels, groups; /* B, C, O; G, which divides C and O */
  RtfSlide time;                                 /* T, U, P: inputs, outputs and taps */
  const int32_t* lengths;                        /* [B], of x; null if all are T */
  RtfRealRows rows;                              /* of y, as [B U, O] */
  const float* x;                                /* [B, T, C] */
  int64_t words;
  const int32_t* matrix; /* [words]: a packed matrix [P C / G, O] */
  const float* bias;     /* [O], or null */
  float* y;              /* [B, U, O] */
} RtfPackedConv;
RtfStatus rtf_packed_conv(const RtfPackedConv* args);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
