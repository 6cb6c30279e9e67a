/* The C ABI of the kernels. It knows nothing of TensorFlow.
 *
 * Each kernel takes one struct of sizes, options and pointers. The caller owns all buffers. They are dense and
 * row-major, and the const ones are inputs. Kernels check lengths and labels, never read padding, and fill each output
 * completely. Any number of threads may call them at once.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum { RTF_OK, RTF_INVALID_ARGUMENT, RTF_OUT_OF_MEMORY } RtfStatus;

/* Why this thread's last call failed. */
const char* rtf_last_error(void);

/* The most threads that one call uses. 0 means TF_NUM_INTRAOP_THREADS if that is set, else each usable CPU. */
void rtf_set_num_threads(int count);

/* The instruction set in use: RETURNN_TF_ISA if that is set, else the best that the CPU has. Null on error. */
const char* rtf_isa(void);

/* Switches to "avx512", "avx2", "neon" or "plain". Fails if this CPU or this build lacks it. */
RtfStatus rtf_set_isa(const char* name);

/* y = x w on real frames and 0 on padded ones. */
typedef struct {
  int64_t frames, batch, inputs, outputs; /* T, B, I, O */
  const float* x;                         /* [T, B, I] */
  const float* w;                         /* [I, O] */
  const int32_t* lengths;                 /* [B] */
  float* y;                               /* [T, B, O] */
} RtfProject;
RtfStatus rtf_project(const RtfProject* args);

/* Its two gradients are two kernels, because a first layer needs only the one for w. */
typedef struct {
  int64_t frames, batch, inputs, outputs; /* T, B, I, O */
  const float* d_y;                       /* [T, B, O] */
  const float* w;                         /* [I, O] */
  const int32_t* lengths;                 /* [B] */
  float* d_x;                             /* [T, B, I] */
} RtfProjectInputGrad;
RtfStatus rtf_project_input_grad(const RtfProjectInputGrad* args);

typedef struct {
  int64_t frames, batch, inputs, outputs; /* T, B, I, O */
  const float* x;                         /* [T, B, I] */
  const float* d_y;                       /* [T, B, O] */
  const int32_t* lengths;                 /* [B] */
  float* d_w;                             /* [I, O] */
} RtfProjectWeightGrad;
RtfStatus rtf_project_weight_grad(const RtfProjectWeightGrad* args);

/* Weights in the order in which rtf_packed_linear reads them. That order depends on the instruction set. */
typedef struct {
  int64_t inputs, width; /* I, W: a multiple of 32 */
  const float* w;        /* [I, W] */
  float* packed;         /* [I, W] */
} RtfPackWeights;
RtfStatus rtf_pack_weights(const RtfPackWeights* args);

/* y = x w + bias, for the first O columns of w. */
typedef struct {
  int64_t rows, inputs, width, outputs; /* N, I, W, O */
  const float* x;                       /* [N, I] */
  const float* packed;                  /* [I, W] */
  const float* bias;                    /* [O] */
  float* y;                             /* [N, O] */
} RtfPackedLinear;
RtfStatus rtf_packed_linear(const RtfPackedLinear* args);

/* Self-attention of each hypothesis to its own past, after this step's key and value have gone into the caches. */
typedef struct {
  int64_t batch, beam, heads, key_size, value_size, capacity, steps; /* B, K, H, D, V, C, T */
  const float *keys, *values;                                        /* [B, C, K, H, D] and [B, C, K, H, V] */
  const float* projected;                                            /* [B, K, H, 2D + V] query, key and value */
  const int32_t* slots;         /* [B, K, T] each hypothesis's place among the K, in each step up to this one */
  float* y;                     /* [B, K, H, V] */
  float *new_keys, *new_values; /* may be keys and values */
} RtfCachedAttention;
RtfStatus rtf_cached_attention(const RtfCachedAttention* args);

/* y[b, k, h] = x[b, k, h] matrices[b, h] */
typedef struct {
  int64_t batch, beam, heads, inputs, outputs; /* B, K, H, I, O */
  const float* x;                              /* [B, K, H, I] */
  const float* matrices;                       /* [B, H, I, O] */
  float* y;                                    /* [B, K, H, O] */
} RtfBeamProduct;
RtfStatus rtf_beam_product(const RtfBeamProduct* args);

/* energy[b, k, t] = tanh(keys[b, t] + query[b, k] + feedback[b, k, t] w_feedback) w_energy */
typedef struct {
  int64_t batch, beam, frames, features, channels; /* B, K, T, F, C */
  const float* keys;                               /* [B, T, F] */
  const float* query;                              /* [B, K, F] */
  const float* feedback;                           /* [B, K, T, C] */
  const float* w_feedback;                         /* [C, F] */
  const float* w_energy;                           /* [F] */
  float* energy;                                   /* [B, K, T] */
} RtfAdditiveEnergy;
RtfStatus rtf_additive_energy(const RtfAdditiveEnergy* args);

/* The K greatest of each row's log softmax, best first. Of equal ones, the lower label comes first. */
typedef struct {
  int64_t rows, classes, count; /* N, V, K */
  const float* logits;          /* [N, V] */
  float* log_probs;             /* [N, K] */
  int32_t* labels;              /* [N, K] */
} RtfBestLabels;
RtfStatus rtf_best_labels(const RtfBestLabels* args);

/* y = (x - mean) / sqrt(variance + epsilon) * scale + bias, with the moments of each row. */
typedef struct {
  int64_t rows, features; /* N, F */
  float epsilon;
  const float* x;            /* [N, F] */
  const float *scale, *bias; /* [F] */
  float* y;                  /* [N, F] */
} RtfLayerNorm;
RtfStatus rtf_layer_norm(const RtfLayerNorm* args);

typedef struct {
  int64_t rows, features; /* N, F */
  float epsilon;
  const float *x, *d_y;    /* [N, F] */
  const float* scale;      /* [F] */
  float* d_x;              /* [N, F]; may be d_y */
  float *d_scale, *d_bias; /* [F] */
} RtfLayerNormGrad;
RtfStatus rtf_layer_norm_grad(const RtfLayerNormGrad* args);

/* loss = -log softmax(logits)[label] */
typedef struct {
  int64_t rows, classes; /* N, V */
  const float* logits;   /* [N, V] */
  const int32_t* labels; /* [N] */
  float* loss;           /* [N] */
  float* norms;          /* [N, 2] for the gradient */
} RtfCrossEntropy;
RtfStatus rtf_cross_entropy(const RtfCrossEntropy* args);

typedef struct {
  int64_t rows, classes; /* N, V */
  const float* logits;   /* [N, V] */
  const int32_t* labels; /* [N] */
  const float* norms;    /* [N, 2] */
  const float* d_loss;   /* [N] */
  float* d_logits;       /* [N, V]; may be logits */
} RtfCrossEntropyGrad;
RtfStatus rtf_cross_entropy_grad(const RtfCrossEntropyGrad* args);

/* y[b, t] = the sum over k of x[b, t + k - left] * w[k], where frames outside of x are 0. */
typedef struct {
  int64_t batch, frames, channels, window, left; /* B, T, C, W */
  const float* x;                                /* [B, T, C] */
  const float* w;                                /* [W, C] */
  float* y;                                      /* [B, T, C] */
} RtfDepthwiseConv;
RtfStatus rtf_depthwise_conv(const RtfDepthwiseConv* args);

/* The gradient for x is the same convolution, with the filter reversed. */
typedef struct {
  int64_t batch, frames, channels, window, left; /* B, T, C, W */
  const float *x, *d_y;                          /* [B, T, C] */
  float* d_w;                                    /* [W, C] */
} RtfDepthwiseConvWeightGrad;
RtfStatus rtf_depthwise_conv_weight_grad(const RtfDepthwiseConvWeightGrad* args);

/* An LSTM over whole sequences. The gate order is cell, in, forget, out. */
typedef struct {
  int64_t frames, batch, units; /* T, B, H */
  bool reverse;
  const float* x;         /* [T, B, 4H] projected inputs */
  const float* w;         /* [H, 4H] */
  const float* bias;      /* [4H] */
  const int32_t* lengths; /* [B] */
  const float *h0, *c0;   /* [B, H] */
  float* y;               /* [T, B, H] */
  float *h, *c;           /* [B, H] the state after each sequence's last step */
  float* gates;           /* [T, B, 4H] activated, for the gradient; may be x, whose padding then stays */
  float* cells;           /* [T, B, H] for the gradient */
} RtfLstm;
RtfStatus rtf_lstm(const RtfLstm* args);

typedef struct {
  int64_t frames, batch, units; /* T, B, H */
  bool reverse;
  const float* w;         /* [H, 4H] */
  const int32_t* lengths; /* [B] */
  const float *h0, *c0;   /* [B, H] */
  const float* y;         /* [T, B, H] */
  const float* gates;     /* [T, B, 4H] */
  const float* cells;     /* [T, B, H] */
  const float* d_y;       /* [T, B, H] */
  const float *d_h, *d_c; /* [B, H] */
  float* d_x;             /* [T, B, 4H]; may be gates */
  float* d_w;             /* [H, 4H] */
  float* d_bias;          /* [4H] */
  float *d_h0, *d_c0;     /* [B, H] */
} RtfLstmGrad;
RtfStatus rtf_lstm_grad(const RtfLstmGrad* args);

/* The pointwise part of one LSTM step. */
typedef struct {
  int64_t batch, units; /* B, H */
  const float* gates;   /* [B, 4H] not yet activated */
  const float* c0;      /* [B, H] */
  float *h, *c;         /* [B, H] */
} RtfLstmStep;
RtfStatus rtf_lstm_step(const RtfLstmStep* args);

typedef struct {
  int64_t batch, units;   /* B, H */
  const float* gates;     /* [B, 4H] not yet activated */
  const float* c0;        /* [B, H] */
  const float *d_h, *d_c; /* [B, H] */
  float* d_gates;         /* [B, 4H] */
  float* d_c0;            /* [B, H] */
} RtfLstmStepGrad;
RtfStatus rtf_lstm_step_grad(const RtfLstmStepGrad* args);

/* The inputs that the CTC loss and the best path share. */
typedef struct {
  int64_t frames, batch, classes, max_labels; /* T, B, V, L */
  int32_t blank_index;                        /* counts from the end if negative */
  bool label_loop;                            /* whether a label may last several frames */
  const float* logits;                        /* [T, B, V] */
  const int32_t* logit_lengths;               /* [B] */
  const int32_t* targets;                     /* [B, L] */
  const int32_t* target_lengths;              /* [B] */
} RtfCtcInputs;

typedef struct {
  RtfCtcInputs in;
  bool logits_normalized;
  float* loss;     /* [B]; 0 where there is no alignment */
  float* log_norm; /* [T, B, 2] each frame's greatest logit and the rest of its log-sum-exp, for the gradient */
} RtfCtcLoss;
RtfStatus rtf_ctc_loss(const RtfCtcLoss* args);

typedef struct {
  RtfCtcInputs in;
  bool logits_normalized;
  const float* log_norm; /* [T, B, 2] */
  const float* d_loss;   /* [B] */
  float* d_logits;       /* [T, B, V] */
} RtfCtcLossGrad;
RtfStatus rtf_ctc_loss_grad(const RtfCtcLossGrad* args);

typedef struct {
  RtfCtcInputs in;
  int32_t* path; /* [T, B]; blank in padding and where there is no alignment */
} RtfCtcBestPath;
RtfStatus rtf_ctc_best_path(const RtfCtcBestPath* args);

typedef struct {
  int64_t frames, batch, classes; /* T, B, V */
  int32_t blank_index;
  bool label_loop;
  const float* logits;          /* [T, B, V] */
  const int32_t* logit_lengths; /* [B] */
  int32_t* labels;              /* [B, T] padded with 0 */
  int32_t* lengths;             /* [B] */
} RtfCtcGreedyDecode;
RtfStatus rtf_ctc_greedy_decode(const RtfCtcGreedyDecode* args);

/* The likeliest label sequence that a prefix beam search finds. A label may last several frames. The softmax is part of
 * the op. If every sequence has probability 0 or NaN, the result is empty.
 */
typedef struct {
  int64_t frames, batch, classes; /* T, B, V */
  int32_t blank_index, beam_width;
  const float* logits;          /* [T, B, V] */
  const int32_t* logit_lengths; /* [B] */
  int32_t* labels;              /* [B, T] padded with 0 */
  int32_t* lengths;             /* [B] */
} RtfCtcBeamSearch;
RtfStatus rtf_ctc_beam_search(const RtfCtcBeamSearch* args);

/* The inputs that the transducer loss and its best path share. Node (t, u) is frame t after u labels; a path starts at
 * (0, 0). With T and L the lengths of its sequence, it ends at (T, L). Three kinds of arc leave a node with t < T:
 *   0 blank:  to (t + 1, u), with the class blank_index;
 *   1 label:  if u < L, to (t, u + 1), or to (t + 1, u + 1) if monotonic, with the class targets[u];
 *   2 repeat: if label_repeats and u > 0, to (t + 1, u), with the class targets[u - 1].
 * An arc's probability is that of its class in the softmax of the node's logits. So a path has T + L arcs, or T if
 * monotonic. Only nodes on some path are read: if monotonic, those with u <= t and L - u <= T - t.
 * A label must be a class other than the blank. A logit of -infinity forbids an arc.
 */
typedef struct {
  int64_t batch, frames, max_labels, classes; /* B, T, L, V */
  int32_t blank_index;                        /* counts from the end if negative */
  bool monotonic;
  bool label_repeats;            /* needs monotonic */
  bool logits_normalized;        /* the logits are log probabilities: no softmax */
  const float* logits;           /* [B, T, L + 1, V] */
  const int32_t* logit_lengths;  /* [B] */
  const int32_t* targets;        /* [B, L] */
  const int32_t* target_lengths; /* [B] */
} RtfRnntInputs;

/* Without a path, loss and occupancy are 0. If an arc's log probability is NaN or +infinity, the loss is NaN, and so is
 * the occupancy of the sequence's blank arcs. */
typedef struct {
  RtfRnntInputs in;
  float* loss;      /* [B] -log p(targets) */
  float* log_norm;  /* [B, T, L + 1, 2] as for CTC; 0 if logits_normalized and at nodes that are not read */
  float* occupancy; /* [B, T, L + 1, 3] p(arc | targets) by kind; 0 where there is no such arc */
} RtfRnntLoss;
RtfStatus rtf_rnnt_loss(const RtfRnntLoss* args);

/* At each node: d_loss * (softmax * the sum of its occupancies - each arc's occupancy at that arc's class), without the
 * first term if logits_normalized. A node whose occupancies are all 0 gets 0, and its logits are not read. */
typedef struct {
  RtfRnntInputs in;
  const float* log_norm;  /* [B, T, L + 1, 2] */
  const float* occupancy; /* [B, T, L + 1, 3] */
  const float* d_loss;    /* [B] */
  float* d_logits;        /* [B, T, L + 1, V]; may be in.logits */
} RtfRnntLossGrad;
RtfStatus rtf_rnnt_loss_grad(const RtfRnntLossGrad* args);

/* Where paths of equal score meet, a blank wins over a repeat, and both over a label. */
typedef struct {
  RtfRnntInputs in;
  int32_t* path;   /* [B, T + L] the class of each arc, then blanks; all blank unless log_prob is finite */
  float* log_prob; /* [B] of that path; -infinity without one, NaN as for the loss */
} RtfRnntBestPath;
RtfStatus rtf_rnnt_best_path(const RtfRnntBestPath* args);

/* A weighted automaton for each sequence, and the scores that it reads. A path takes one arc per frame, so there are no
 * epsilon arcs; cycles and parallel arcs are fine, in any order. Its log score is the sum of `initial` of its first
 * state, of each arc's weight and its frame's score for the arc's class, and of `final` of its last state.
 * Any of these may be -infinity. If one that is read is NaN or +infinity, the sequence's log_prob is NaN. Read are all
 * of `initial` and `final`, the first arc_counts[b] weights, and in real frames the scores of those arcs' classes.
 */
typedef struct {
  int64_t frames, batch, classes, max_arcs, states; /* T, B, V, E, S */
  const float* scores;                              /* [T, B, V] log scores; they need not be normalised */
  const int32_t* lengths;                           /* [B] */
  const int32_t* arcs;                              /* [B, E, 3] source and target in 0..S - 1, class in 0..V - 1 */
  const float* weights;                             /* [B, E] log weights */
  const int32_t* arc_counts;                        /* [B] */
  const float *initial, *final;                     /* [B, S] log weights */
} RtfAutomatonInputs;

typedef struct {
  RtfAutomatonInputs in;
  float* log_prob;  /* [B] of all paths together; -infinity without one */
  float* occupancy; /* [T, B, V] = d log_prob / d scores; 0 in padding and without a path; else NaN if log_prob is */
} RtfBaumWelch;
RtfStatus rtf_baum_welch(const RtfBaumWelch* args);

/* Among paths of equal score, the first last state wins, and then at each state the first arc into it. */
typedef struct {
  RtfAutomatonInputs in;
  int32_t* path;   /* [T, B] the class of each arc; 0 in padding, and unless log_prob is finite */
  float* log_prob; /* [B] of that path; -infinity without one */
} RtfViterbi;
RtfStatus rtf_viterbi(const RtfViterbi* args);

typedef struct {
  int64_t batch, max_a, max_b; /* B, M, N */
  const int32_t* a;            /* [B, M] */
  const int32_t* a_lengths;    /* [B] */
  const int32_t* b;            /* [B, N] */
  const int32_t* b_lengths;    /* [B] */
  int32_t* distance;           /* [B] */
} RtfEditDistance;
RtfStatus rtf_edit_distance(const RtfEditDistance* args);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
