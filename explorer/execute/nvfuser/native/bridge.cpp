// What nvFuser's own bindings lack, for ctypes: compiling without the GIL, and options for a fixed schedule.
//
// nvFuser's headers take longer to compile than a model's kernels, so this declares the little that it uses.
// The layouts are those of the one build that bridge.py names.

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace nvfuser {

enum class PrimDataType;
enum class EnableOption;
enum class DisableOption;

struct Fusion;
struct LaunchParams;
struct CompileParams;

struct Vector {
  void **begin = nullptr, **end = nullptr, **capacity = nullptr;
};

struct KernelArgumentHolder {
  KernelArgumentHolder(void** tensors, int count, int device) : device(device) {
    push({tensors, tensors + count, tensors + count});
  }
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
  signed char device;
  std::optional<size_t> cache_id;
};

struct FusionExecutorCache {
  KernelArgumentHolder runFusionWithInputs(
      KernelArgumentHolder inputs, std::optional<PrimDataType> index_type, std::optional<signed char> device);
};

// This takes CompileParams by value, which the ABI passes as a reference to the caller's copy.
struct KernelExecutor {
  void compile(Fusion*, const KernelArgumentHolder& inputs, const LaunchParams&, CompileParams&, int scheduler)
      asm("_ZN7nvfuser14KernelExecutor7compileEPNS_6FusionERKNS_20KernelArgumentHolderERKNS_12LaunchParamsENS_"
          "13CompileParamsENS_13SchedulerTypeE");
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

// An exception that reached ctypes would abort the process. This returns its text, or null.
template <typename Call>
const char* error_of(Call call) {
  thread_local std::string error;
  try {
    call();
    return nullptr;
  } catch (const std::exception& caught) {
    return (error = caught.what()).c_str();
  }
}

extern "C" {

bool enable_fast_math(bool on) { return set(*stringToEnableOption("fast_math"), on); }

bool disable_own_threads(bool on) { return set(*stringToDisableOption("parallel_compile"), on); }

const char* run(FusionExecutorCache* cache, void** tensors, int inputs, int device) {
  return error_of([&] { cache->runFusionWithInputs({tensors, inputs, device}, std::nullopt, device); });
}

const char* compile(KernelExecutor* kernel, Fusion* fusion, LaunchParams* launching, CompileParams* compiling,
                    int scheduler, void** tensors, int inputs, int device) {
  return error_of([&] { kernel->compile(fusion, {tensors, inputs, device}, *launching, *compiling, scheduler); });
}

// Whether nvFuser's own code finds a holder's fields where they are declared here.
bool holds(void** tensors, int count) {
  KernelArgumentHolder holder(tensors, count, 5);
  bool is_filled = holder.arguments.begin < holder.arguments.end && holder.arguments.end <= holder.arguments.capacity;
  return is_filled && holder.device == 5 && !holder.cache_id;
}

}  // extern "C"
}  // namespace nvfuser
