/* The C ABI of attention over whole sequences. The conventions are those of api.h. */
#pragma once

#include "kernels/api.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Query i of a sequence stands at position past + i, and key j at position j. With q and k rotated by those positions,
 * the energy is scale * ((q + content_bias) . k + (q + distance_bias) . distance_keys[j - i + zero_distance]).
 * That index is clipped to the table. H / G neighbouring heads share a key and a value. Optional inputs may be null. */
typedef struct {
  int64_t batch, queries, keys, heads, kv_heads, key_size, value_size; /* B, T, S, H, G, D, V */
  int64_t tables, distances, table_heads;                              /* A: 1 or B; R; E: 1 or H */
  float scale, drop_rate;
  int32_t zero_distance;
  int64_t chunk_size;           /* If above 0, a query sees no key behind its own chunk of so many positions, ... */
  int64_t left_context;         /* ... and only this many before that chunk, or all if this is negative. */
  bool causal;                  /* No query sees a key at a later position. */
  bool shared_drops;            /* All queries, heads and sequences drop the same keys. */
  const float* query;           /* [B, T, H, D] */
  const float* key;             /* [B, S, G, D] */
  const float* value;           /* [B, S, G, V] */
  const int32_t* query_lengths; /* [B], optional */
  const int32_t* key_lengths;   /* [B], optional */
  const int32_t* past;          /* [B], optional */
  const float* distance_keys;   /* [A, R, E, D], optional */
  const float* content_bias;    /* [H, D], optional */
  const float* distance_bias;   /* [H, D], optional */
  const float* frequencies;     /* [D / 2], optional: features 2n and 2n + 1 turn by position * frequencies[n] */
  const int32_t* seed;          /* [2] random words, for a drop_rate above 0 */
} RtfAttentionInputs;

typedef struct {
  RtfAttentionInputs in;
  float* y; /* [B, T, H, V]: 0 for a query that is padding or sees no key */
} RtfAttention;
RtfStatus rtf_attention(const RtfAttention* args);

/* Each gradient has the shape of its input, and is left alone if that input is null. */
typedef struct {
  RtfAttentionInputs in;
  const float* d_y;
  float *d_query, *d_key, *d_value, *d_distance_keys, *d_content_bias, *d_distance_bias;
} RtfAttentionGrad;
RtfStatus rtf_attention_grad(const RtfAttentionGrad* args);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
