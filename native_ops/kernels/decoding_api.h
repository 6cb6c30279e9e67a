/* The C ABI of CTC's n-best search, and of what it knows about words. The rules of api.h hold. */
#pragma once

#include "kernels/api.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* An n-gram model in the hands of KenLM. While one is open, opening the same file again costs nothing. */
typedef struct RtfNgramModel RtfNgramModel;
RtfStatus rtf_open_ngram_model(const char* path, RtfNgramModel** model);
void rtf_close_ngram_model(RtfNgramModel* model);
/* Its words in the order of their ids, each followed by a newline. The model owns the text. */
const char* rtf_ngram_model_words(const RtfNgramModel* model);

/* Sequences of any length: number i is values[starts[i]] up to values[starts[i + 1]]. */
typedef struct {
  int64_t count, num_values;
  const int32_t* starts; /* [count + 1] */
  const int32_t* values; /* [num_values] */
} RtfRagged;

typedef enum {
  RTF_NO_WORDS,      /* A hypothesis is a sequence of labels. */
  RTF_ANY_WORDS,     /* Labels spell bytes, and a space ends a word. The entries are the bytes of known words. */
  RTF_LISTED_WORDS,  /* Likewise, and there are no other words. */
  RTF_PRONUNCIATIONS /* The entries are sequences of labels. */
} RtfWordKind;

typedef struct {
  RtfWordKind kind;
  RtfRagged spellings;        /* of each class. One that is no label spells a negative number. */
  int32_t separator;          /* the label between pronunciations, or -1 if they follow each other directly */
  RtfRagged entries;          /* E, none empty */
  const int32_t* entry_words; /* [E]; -1 for silence */
  const float* entry_scores;  /* [E], log probabilities */
  int64_t words;              /* N */
  const int32_t* lm_ids;      /* [N]; 0 for a word that the n-gram model lacks */
  const float* lm_shares;     /* [N], the log of each word's share of its id's probability */
  RtfRagged phrases;          /* of words; P, none empty */
  const float* boosts;        /* [P] */
  const char* lm_path;        /* empty without an n-gram model */
  int32_t lm_end_id;          /* of "</s>" */
  float lm_scale, word_score;
} RtfWordTables;

/* The tables in the form for searching. It keeps no pointer to them. */
typedef struct RtfWordModel RtfWordModel;
RtfStatus rtf_make_word_model(const RtfWordTables* tables, RtfWordModel** model);
void rtf_delete_word_model(RtfWordModel* model);

typedef struct {
  int64_t classes, beam; /* V, W */
  int32_t blank_index;
  bool label_loop;
  float beam_threshold;
  const RtfWordModel* word_model;
} RtfCtcRules;

/* The W best hypotheses of each sequence, best first. If there are fewer, the rest are empty, with the score -1e30.
 * NaN in a sequence's frames makes all its scores NaN.
 */
typedef struct {
  RtfCtcRules rules;
  int64_t frames, batch;        /* T, B */
  int64_t max_words;            /* U: T for pronunciations, and else 0 */
  const float* log_probs;       /* [T, B, V] */
  const int32_t* logit_lengths; /* [B] */
  int32_t* labels;              /* [B, W, T] */
  int32_t* lengths;             /* [B, W] */
  float* scores;                /* [B, W] */
  int32_t* words;               /* [B, W, U] */
  int32_t* word_counts;         /* [B, W] */
  int32_t* label_words;         /* [B, W, U]: the position of each label's word, or -1 between words */
} RtfCtcPrefixSearch;
RtfStatus rtf_ctc_prefix_search(const RtfCtcPrefixSearch* args);

/* The same search of one sequence that comes in pieces. The word model must outlive it. */
typedef struct RtfCtcStream RtfCtcStream;
RtfStatus rtf_start_ctc_stream(const RtfCtcRules* rules, RtfCtcStream** stream);
void rtf_delete_ctc_stream(RtfCtcStream* stream);
RtfStatus rtf_feed_ctc_stream(RtfCtcStream* stream, const float* log_probs, int64_t frames);

typedef struct {
  int32_t *labels, *words, *label_words; /* Each has room for a value for each frame so far. */
  int32_t length, word_count;
  float score;
} RtfCtcHypothesis;
/* The best hypothesis if the sequence ends here or, without a score, the part that no later frame can change. */
RtfStatus rtf_read_ctc_stream(RtfCtcStream* stream, bool only_settled, RtfCtcHypothesis* found);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
