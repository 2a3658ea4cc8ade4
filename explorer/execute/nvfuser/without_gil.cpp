// Calls nvFuser for ctypes, which releases the GIL. nvFuser's own bindings hold it.
//
// nvFuser's headers take longer to compile than a model's kernels, so this declares the little that it uses.
// The layouts are those of the one build that without_gil.py names.

#include <cstdio>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace nvfuser {

enum class PrimDataType;
enum class EnableOption;
enum class DisableOption;

struct Vector {
  void **begin = nullptr, **end = nullptr, **capacity = nullptr;
};

struct KernelArgumentHolder {
  KernelArgumentHolder(void** tensors, int count) { push({tensors, tensors + count, tensors + count}); }
  KernelArgumentHolder(const KernelArgumentHolder&) = delete;
  // nvFuser's destructor is not exported.
  ~KernelArgumentHolder() {
    while (arguments.begin != arguments.end) erase(arguments.begin);
    operator delete(arguments.begin);
  }

  void push(const Vector& tensors) asm("_ZN7nvfuser20KernelArgumentHolder4pushERKSt6vectorIN2at6TensorESaIS3_EE");
  void erase(const void* argument) asm(
      "_ZN7nvfuser20KernelArgumentHolder5eraseERKN12dynamic_type11DynamicTypeINS1_10ContainersIJSt6vectorEEEJNS_"
      "12StructHandleENS_7PointerENS_6OpaqueEN2at6TensorESt7complexIdEdlbEEE");

  Vector arguments;
  signed char device = 0;
  std::optional<size_t> cache_id;
};

struct FusionExecutorCache {
  KernelArgumentHolder runFusionWithInputs(
      KernelArgumentHolder inputs, std::optional<PrimDataType> index_type, std::optional<signed char> device);
};

template <typename Option>
struct Options {
  std::unordered_map<Option, std::vector<std::string>> set;
};

template <typename Option>
struct OptionsGuard {
  static Options<Option>& getCurOptions();
};

std::optional<EnableOption> stringToEnableOption(const std::string& name);
std::optional<DisableOption> stringToDisableOption(const std::string& name);

// Returns whether it was set. No other thread may be in nvFuser.
template <typename Option>
bool set(Option option, bool on) {
  auto& options = OptionsGuard<Option>::getCurOptions().set;
  bool was_on = options.erase(option);
  if (on) options[option];
  return was_on;
}

extern "C" bool enable_fast_math(bool on) { return set(*stringToEnableOption("fast_math"), on); }

extern "C" bool disable_own_threads(bool on) { return set(*stringToDisableOption("parallel_compile"), on); }

// An exception that reached ctypes would abort the process, so it is written to `error`.
extern "C" bool run(FusionExecutorCache* cache, void** tensors, int count, int device, char* error, int size) {
  try {
    cache->runFusionWithInputs({tensors, count}, std::nullopt, device);
    return true;
  } catch (const std::exception& caught) {
    std::snprintf(error, size, "%s", caught.what());
    return false;
  }
}

}  // namespace nvfuser
