/* The C ABI of the kernels that a training step mostly consists of. The rules of api.h hold here too.
 *
 * Most work on the rows of a matrix, of which some are padding. Those cost no arithmetic. In a gradient they are 0. In
 * a result they repeat a real row: zeros would turn into NaN in a later division by a norm, and from there reach the
 * gradients of other parameters.
 */
#pragma once

#include "kernels/api.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct {
  int64_t count;          /* N */
  const int32_t* is_real; /* [N], 0 for padding; null if all are real */
} RtfRealRows;

/* A kernel and those for its gradients share one struct. Each uses the fields that its formula names. */

/* y = x w + bias */
typedef struct {
  RtfRealRows rows;
  int64_t inputs, outputs; /* I, O */
  bool transposed;         /* whether w and d_w are [O, I] */
  const float* x;          /* [N, I] */
  const float* w;          /* [I, O] */
  const float* bias;       /* [O], or null */
  float* y;                /* [N, O] */
  const float* d_y;
  float *d_x, *d_w, *d_bias;
} RtfAffine;
RtfStatus rtf_affine(const RtfAffine* args);
RtfStatus rtf_affine_input_grad(const RtfAffine* args);
RtfStatus rtf_affine_weight_grad(const RtfAffine* args);

typedef enum {
  RTF_POINTWISE_IDENTITY,
  RTF_POINTWISE_RELU,
  RTF_POINTWISE_RELU_SQUARE,
  RTF_POINTWISE_SIGMOID,
  RTF_POINTWISE_TANH,
  RTF_POINTWISE_SWISH,
  RTF_POINTWISE_GELU,
  RTF_NUM_ACTIVATIONS
} RtfPointwiseActivation;

/* y = residual + scale * dropout(activation(x)). The mask is that of TensorFlow's stateless_uniform >= rate. */
typedef struct {
  RtfRealRows rows;
  int64_t features;   /* F */
  int64_t activation; /* an RtfPointwiseActivation */
  float rate, scale;
  bool shares_mask;      /* whether all rows have the same mask */
  const int64_t* seed;   /* [2]; not read if the rate is 0 */
  const float* x;        /* [N, F] */
  const float* residual; /* [N, F], or null. Its padded rows go to y */
  float* y;              /* [N, F]; may be x */
  const float* d_y;
  float* d_x; /* may be d_y */
} RtfPointwise;
RtfStatus rtf_pointwise(const RtfPointwise* args);
RtfStatus rtf_pointwise_grad(const RtfPointwise* args);

/* y = activation(the first half of each row of x) * gate_activation(its second half) */
typedef struct {
  RtfRealRows rows;
  int64_t features; /* F */
  int64_t activation, gate_activation;
  const float* x; /* [N, 2F] */
  float* y;       /* [N, F] */
  const float* d_y;
  float* d_x; /* may be x */
} RtfGate;
RtfStatus rtf_gate(const RtfGate* args);
RtfStatus rtf_gate_grad(const RtfGate* args);

/* y = (x - mean) / sqrt(variance + epsilon) * scale + bias, with the moments of each row. With rms, the mean is 0. */
typedef struct {
  RtfRealRows rows;
  int64_t features; /* F */
  float epsilon;
  bool rms;
  const float* x;     /* [N, F] */
  const float* scale; /* [F] */
  const float* bias;  /* [F], or null */
  float* y;           /* [N, F] */
  const float* d_y;
  float *d_x, *d_scale, *d_bias; /* d_x may be d_y */
} RtfFrameNorm;
RtfStatus rtf_frame_norm(const RtfFrameNorm* args);
RtfStatus rtf_frame_norm_grad(const RtfFrameNorm* args);

/* The same formula with the moments of each column, over the rows that count. Without any, both moments are 0. */
typedef struct {
  RtfRealRows rows;
  RtfRealRows counted;  /* a part of the real rows */
  int64_t features; /* F */
  float epsilon;
  const float* x;            /* [N, F] */
  const float *scale, *bias; /* [F] */
  float* y;                  /* [N, F] */
  float *mean, *variance;    /* [F]; the gradient reads them */
  const float* d_y;
  float *d_x, *d_scale, *d_bias; /* d_x may be d_y */
} RtfBatchNorm;
RtfStatus rtf_batch_norm(const RtfBatchNorm* args);
RtfStatus rtf_batch_norm_grad(const RtfBatchNorm* args);

/* How a window moves along one axis. */
typedef struct {
  int64_t inputs, outputs; /* the sizes of the axis */
  int64_t taps, stride, dilation;
  int64_t before; /* the padding before the first input, or -1 for TensorFlow's "SAME" on each sequence alone */
} RtfSlide;

/* A convolution or a max pooling over time and one more axis. Both ignore what lies outside of a sequence. */
typedef struct {
  int64_t batch, channels, out_channels; /* B, C, O */
  RtfSlide time, width;                  /* T, U, P; F, V, Q: inputs, outputs and taps */
  const int32_t* lengths;                /* [B], of x; null if all are T */
  RtfRealRows rows;                          /* of y, as [B U, V O] */
  const float* x;                        /* [B, T, F, C] */
  const float* w;                        /* [P, Q, C, O] or, for the depthwise kernels, [P, C] */
  const float* bias;                     /* [O], or null */
  float* y;                              /* [B, U, V, O] */
  const float* d_y;
  float *d_x, *d_w, *d_bias;
} RtfWindows;
RtfStatus rtf_conv(const RtfWindows* args);
RtfStatus rtf_conv_input_grad(const RtfWindows* args);
RtfStatus rtf_conv_weight_grad(const RtfWindows* args);

/* These keep the channels apart. They take F = V = Q = 1, and no stride or dilation. */
RtfStatus rtf_depthwise(const RtfWindows* args);
RtfStatus rtf_depthwise_input_grad(const RtfWindows* args);
RtfStatus rtf_depthwise_weight_grad(const RtfWindows* args);

/* Among equal inputs, the first gets the gradient. */
RtfStatus rtf_max_pool(const RtfWindows* args);
RtfStatus rtf_max_pool_grad(const RtfWindows* args);

typedef struct {
  float* data;
  int64_t size;
} RtfArray;

/* The numbers of an optimizer's step. native_ops.UpdateRule has the formulas. */
typedef struct {
  float clip_value, gradient_scale, drops_nonfinite, l2, decay;
  float beta1, m_gain, beta2, v_gain;
  float m_rate, g_rate, v_scale, epsilon;
} RtfUpdateRule;

/* One step for many parameters, which changes them and their slots in place. */
typedef struct {
  int64_t count, num_slots; /* K; S, at most 3 */
  RtfUpdateRule rule;
  const RtfArray *params, *gradients; /* [K] */
  const RtfArray* slots;              /* [K, S] */
} RtfUpdate;
RtfStatus rtf_update(const RtfUpdate* args);

/* The Euclidean norm of all arrays together. */
typedef struct {
  int64_t count;
  const RtfArray* arrays;
  float* norm;
} RtfGlobalNorm;
RtfStatus rtf_global_norm(const RtfGlobalNorm* args);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
