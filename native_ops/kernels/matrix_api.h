/* The C ABI of packed matrices: weights in the order, and the type, in which products read them fastest.
 * The rules of api.h hold. A packed matrix is an array of 32-bit words that describes itself, and suits every CPU.
 */
#pragma once

#include "kernels/api.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* AUTO is bfloat16 or float16 if that holds every value exactly, and else float32. Only AUTO chooses FLOAT16.
 * INT8 has a scale for each output. */
typedef enum {
  RTF_WEIGHTS_AUTO,
  RTF_WEIGHTS_FLOAT32,
  RTF_WEIGHTS_BFLOAT16,
  RTF_WEIGHTS_INT8,
  RTF_WEIGHTS_FLOAT16
} RtfWeightType;

typedef enum {
  RTF_IDENTITY,
  RTF_RELU,
  RTF_GELU, /* with erf */
  RTF_GELU_TANH,
  RTF_SILU,
  RTF_SIGMOID,
  RTF_TANH,
  RTF_RELU_SQUARE
} RtfActivation;

/* A gated product multiplies its two halves, and so has half as many outputs. One half takes the activation. */
typedef enum { RTF_NO_GATE, RTF_ACTIVATE_FIRST_HALF, RTF_ACTIVATE_SECOND_HALF } RtfGating;

typedef struct {
  int64_t inputs, outputs; /* I, O */
  const float* w;          /* [I, O] or, if transposed, [O, I] */
  bool transposed;
  int32_t type;                                     /* an RtfWeightType */
  int32_t* (*allocate)(void* owner, int64_t words); /* Called once, for the result: its size depends on the values. */
  void* owner;
} RtfPackMatrix;
RtfStatus rtf_pack_matrix(const RtfPackMatrix* args);

/* The values that products with a packed matrix use. */
typedef struct {
  int64_t words, inputs, outputs; /* P, I, O */
  const int32_t* matrix;          /* [P] */
  float* w;                       /* [I, O] */
} RtfUnpackMatrix;
RtfStatus rtf_unpack_matrix(const RtfUnpackMatrix* args);

/* The rows of a matrix [O, I] that labels select. The matrix is either `w`, or was packed as a transposed one. */
typedef struct {
  int64_t words, count, inputs, outputs; /* P, N, I, O */
  const float* w;                        /* [O, I], or null */
  const int32_t* matrix;                 /* [P], if w is null */
  const int32_t* labels;                 /* [N] */
  float* y;                              /* [N, I] */
} RtfMatrixRows;
RtfStatus rtf_matrix_rows(const RtfMatrixRows* args);

/* y = residual + activation(x w + bias). With a gate, w and bias have 2 O columns. */
typedef struct {
  int64_t words, rows, inputs, outputs; /* P, N, I, O */
  const float* x;                       /* [N, I] */
  const int32_t* matrix;                /* [P] */
  const float* bias;                    /* [O], or null */
  const float* residual;                /* [N, O], or null. It may be y. */
  const int32_t* is_real;               /* [N], or null. A row with 0 is not read, and repeats another. */
  int32_t activation, gating;           /* an RtfActivation and an RtfGating */
  float* y;                             /* [N, O] */
} RtfMatrixProduct;
RtfStatus rtf_matrix_product(const RtfMatrixProduct* args);

/* An LSTM without a gradient, on packed recurrent weights. */
typedef struct {
  RtfLstm lstm;          /* Its w is not read, and its gates and cells are only scratch memory. */
  int64_t words;         /* P */
  const int32_t* matrix; /* [P], of [H, 4H] */
} RtfPackedLstm;
RtfStatus rtf_packed_lstm(const RtfPackedLstm* args);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
