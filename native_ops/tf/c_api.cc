#include "tf/c_api.h"

#include <dlfcn.h>

#include <optional>

namespace rtf::tf {
namespace {

#ifdef __APPLE__
constexpr char kFramework[] = "libtensorflow_framework.2.dylib";
#else
constexpr char kFramework[] = "libtensorflow_framework.so.2";
#endif

std::optional<Api> look_up() {
  // Python loads TensorFlow with local symbols, so it takes a handle. A monolithic program has them in global scope.
  void* library = dlopen(kFramework, RTLD_LAZY | RTLD_NOLOAD);
  Api api;
#define RTF_LOOK_UP(Result, name, parameters)                                                            \
  api.name = reinterpret_cast<decltype(api.name)>(dlsym(library ? library : RTLD_DEFAULT, "TF_" #name)); \
  if (!api.name) return std::nullopt;
  RTF_TF_FUNCTIONS(RTF_LOOK_UP)
#undef RTF_LOOK_UP
  api.GetInputTensorFromVariable = reinterpret_cast<decltype(api.GetInputTensorFromVariable)>(
      dlsym(library ? library : RTLD_DEFAULT, "TF_GetInputTensorFromVariable"));
  return api;
}

}  // namespace

const Api* api() {
  static const std::optional<Api> found = look_up();
  return found ? &*found : nullptr;
}

}  // namespace rtf::tf
