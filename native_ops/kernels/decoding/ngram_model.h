// An n-gram model, read and queried by KenLM's shared library, which is looked up when a model is first opened.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace rtf::decoding {

namespace kenlm {
struct Model;
}

// A state is `state_size()` bytes that only KenLM reads. Any number of threads may ask for scores at once.
class NgramModel {
 public:
  static constexpr int32_t kUnknownWord = 0;

  // Shared with all who hold the same file open.
  static std::shared_ptr<const NgramModel> open(const std::string& path);

  explicit NgramModel(const std::string& path);
  ~NgramModel();

  size_t state_size() const;
  const void* sentence_start() const;
  const void* no_context() const;
  // The natural log of the probability of `word` after `state`. `next` must be other memory than `state`.
  float score(const void* state, int32_t word, void* next) const;

  int64_t num_words() const { return num_words_; }
  const std::string& words() const { return words_; }

 private:
  std::unique_ptr<kenlm::Model> model_;
  int64_t num_words_ = 0;
  std::string words_;
};

}  // namespace rtf::decoding
