// Attention of one query for each hypothesis and head: to frames that a beam shares, and to a KV cache.
#pragma once

#include <vector>

#include "kernels/search_api.h"

namespace rtf::RTF_ISA {

// `rows` are the hypotheses to work on, in rising order and counted as sequence * beam + hypothesis. `x` and `y` have
// one row for each of them, and the tensors in `p` have all.
void step_attention(const RtfStepAttention& p, int64_t batch, int64_t beam, const std::vector<int64_t>& rows, RtfRows x,
                    RtfRows y);

}  // namespace rtf::RTF_ISA
