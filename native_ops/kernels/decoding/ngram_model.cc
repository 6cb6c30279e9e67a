#include "kernels/decoding/ngram_model.h"

#include <dlfcn.h>
#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "kernels/decoding_api.h"
#include "kernels/runtime/errors.h"

namespace rtf::decoding {

// KenLM's package installs its library without headers. These types have the layout that its virtual interface has
// under the Itanium C++ ABI, as far as we use it.
namespace kenlm {

struct Model {
  virtual ~Model() = default;
  virtual float score(const void* state, uint32_t word, void* next) const = 0;

  size_t state_size;
  const void *sentence_start, *no_context;
};

struct Bytes {
  const char* data;
  size_t size;
};

struct WordListener {
  virtual ~WordListener() = default;
  virtual void add(uint32_t id, const Bytes& word) = 0;
};

struct Config {
  bool show_progress;
  void* messages;
  WordListener* word_listener;
  char rest[1024];
};

}  // namespace kenlm

namespace {

#ifdef __APPLE__
constexpr char kLibrary[] = "libkenlm.dylib";
#else
constexpr char kLibrary[] = "libkenlm.so";
#endif
constexpr int kProbingTables = 0;  // KenLM's fastest form for an ARPA file

// KenLM gives -100 for the unknown word of a model that has none, which no boost could make up for.
constexpr float kLeastUnknownLog10 = -10, kLeastLog10 = -99;

// The one that the process has loaded, or else the one beside ours, as in an export.
void* find_library() {
  if (void* loaded = dlopen(kLibrary, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  Dl_info ours;
  const std::string path = dladdr(kLibrary, &ours) ? ours.dli_fname : "";
  const std::string beside = path.substr(0, path.rfind('/') + 1) + kLibrary;
  if (void* library = dlopen(beside.c_str(), RTLD_NOW)) return library;
  fail("an n-gram model needs KenLM's library: ", dlerror());
}

template <typename Function>
Function* find_function(void* library, const char* name) {
  void* function = dlsym(library, name);
  if (!function) fail("this version of KenLM lacks ", name);
  return reinterpret_cast<Function*>(function);
}

struct WordList final : kenlm::WordListener {
  void add(uint32_t id, const kenlm::Bytes& word) override {
    if (id >= words.size()) words.resize(id + 1);
    words[id].assign(word.data, word.size);
  }
  std::vector<std::string> words;
};

}  // namespace

NgramModel::NgramModel(const std::string& path) {
  void* library = find_library();
  const auto set_defaults = find_function<void(kenlm::Config*)>(library, "_ZN2lm5ngram6ConfigC1Ev");
  const auto load = find_function<kenlm::Model*(const char*, const kenlm::Config&, int)>(
      library, "_ZN2lm5ngram11LoadVirtualEPKcRKNS0_6ConfigENS0_9ModelTypeE");
  WordList list;
  kenlm::Config config;
  set_defaults(&config);
  config.show_progress = false;
  config.messages = nullptr;
  config.word_listener = &list;
  try {
    model_.reset(load(path.c_str(), config, kProbingTables));
  } catch (const std::exception& error) {
    fail(error.what());
  }
  num_words_ = list.words.size();
  for (const std::string& word : list.words) words_.append(word).push_back('\n');
}

NgramModel::~NgramModel() = default;

std::shared_ptr<const NgramModel> NgramModel::open(const std::string& path) {
  struct stat file;
  if (stat(path.c_str(), &file)) fail("there is no n-gram model at ", path);
#ifdef __APPLE__
  const timespec changed = file.st_ctimespec;
#else
  const timespec changed = file.st_ctim;
#endif
  static std::mutex mutex;
  static std::map<std::tuple<dev_t, ino_t, off_t, time_t, long>, std::weak_ptr<const NgramModel>> opened;
  const std::lock_guard lock(mutex);
  auto& known = opened[{file.st_dev, file.st_ino, file.st_size, changed.tv_sec, changed.tv_nsec}];
  std::shared_ptr<const NgramModel> model = known.lock();
  if (!model) known = model = std::make_shared<NgramModel>(path);
  return model;
}

size_t NgramModel::state_size() const { return model_->state_size; }
const void* NgramModel::sentence_start() const { return model_->sentence_start; }
const void* NgramModel::no_context() const { return model_->no_context; }

float NgramModel::score(const void* state, int32_t word, void* next) const {
  const float least = word == kUnknownWord ? kLeastUnknownLog10 : kLeastLog10;
  return std::max(least, model_->score(state, word, next)) * float(M_LN10);
}

}  // namespace rtf::decoding

struct RtfNgramModel {
  std::shared_ptr<const rtf::decoding::NgramModel> model;
};

RtfStatus rtf_open_ngram_model(const char* path, RtfNgramModel** model) {
  return rtf::guarded([&] { *model = new RtfNgramModel{rtf::decoding::NgramModel::open(path)}; });
}

void rtf_close_ngram_model(RtfNgramModel* model) { delete model; }

const char* rtf_ngram_model_words(const RtfNgramModel* model) { return model->model->words().c_str(); }
