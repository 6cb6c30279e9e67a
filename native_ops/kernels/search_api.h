/* The C ABI of the kernels for one step of a beam search over B sequences with K hypotheses each.
 * The rules of api.h hold.
 */
#pragma once

#include "kernels/matrix_api.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Counts the searches that run side by side. While there are several, each call of a kernel takes its share of the
 * threads. `count` is negative when some have ended.
 */
void rtf_add_thread_sharers(int count);

/* A score at or below this belongs to a hypothesis that only fills up the beam. */
#define RTF_IMPOSSIBLE (-1e30f)

/* The K best continuations of each sequence's hypotheses by score * weight, best first. A hypothesis that has ended
 * goes on with `end_label` alone, at no cost. NaN ranks first, so that it is not lost.
 */
typedef struct {
  int64_t batch, beam, classes; /* B, K, V */
  int32_t end_label;
  bool logits_normalized; /* whether the logits are log probabilities already */
  const float* logits;    /* [B, K, V] */
  const float* scores;    /* [B, K] */
  const int32_t* ended;   /* [B, K] */
  const float* weights;   /* [B, K], positive */
  float* new_scores;      /* [B, K] */
  int32_t* sources;       /* [B, K] */
  int32_t* labels;        /* [B, K] */
} RtfPruneBeam;
RtfStatus rtf_prune_beam(const RtfPruneBeam* args);

/* Rows that are `stride` floats apart. With a stride of 0, one row serves all. */
typedef struct {
  float* data;
  int64_t stride;
} RtfRows;

/* Attention to the frames that a sequence's hypotheses share, followed by each one's own steps in a KV cache.
 * For each head, a row of the input has G queries and, with a cache, this step's key and value.
 */
typedef struct {
  int64_t heads, group, key_size, value_size; /* H, G, D, V */
  float scale;
  const float* frequencies; /* [D / 2] for rotary positions, or null */
  const float* bias;        /* [B, K, H, G, P + T], or null. A sequence's steps directly follow its shared frames. */

  int64_t shared_frames;         /* P */
  const float* shared_keys;      /* [B, H, P, D] */
  const float* shared_values;    /* [B, H, P, V] */
  const int32_t* shared_lengths; /* [B], or null if nothing is shared */

  bool has_cache;
  int64_t steps, capacity, new_capacity; /* T, which counts this step, C, N */
  const float* keys;                     /* [B, C, K, H, D] */
  const float* values;                   /* [B, C, K, H, V] */
  const int32_t* slots;                  /* [B, K, T]: which of a step's K entries is the hypothesis's own */
  float* new_keys;                       /* [B, N, K, H, D]. It may be `keys`. */
  float* new_values;                     /* [B, N, K, H, V]. It may be `values`. */
} RtfStepAttention;

/* Exported graphs hold these numbers, so new ones come last. */
typedef enum {
  RTF_STEP_GATHER,   /* y = the active rows of x, which has all */
  RTF_STEP_SCATTER,  /* moves the rows of y to the places of the active ones, with zeros between */
  RTF_STEP_NORM,     /* y = norm(x) * other + bias */
  RTF_STEP_PRODUCT,  /* y = activation(x matrix + bias) + other, with gating as in RtfMatrixProduct */
  RTF_STEP_ACTIVATE, /* y = activation(x) */
  RTF_STEP_ADD,      /* y = x + other */
  RTF_STEP_MULTIPLY, /* y = x * other */
  RTF_STEP_ATTEND    /* y = attention(x) */
} RtfStepOperation;

/* `x`, `other` and `y` have one row for each active hypothesis. What an operation does not need is null. */
typedef struct {
  int32_t operation;       /* an RtfStepOperation */
  int64_t inputs, outputs; /* the widths of x, and of `other` and y */
  RtfRows x, other, y;
  const float* bias;
  float epsilon;
  bool rms; /* whether the norm leaves the mean in */
  const int32_t* matrix;
  int64_t words;
  int32_t activation, gating;
  RtfStepAttention attention;
} RtfStepInstruction;

/* Runs the instructions in their order, for the active hypotheses alone. */
typedef struct {
  int64_t batch, beam, count;             /* B, K, M */
  const int32_t* is_active;               /* [B, K] */
  const RtfStepInstruction* instructions; /* [M] */
} RtfFusedStep;
RtfStatus rtf_fused_step(const RtfFusedStep* args);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
