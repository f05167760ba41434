// The kernels that replace torch's at the CUDA dispatch keys. They lie below autograd, autocast and
// dispatch modes, which therefore see just what they would on a card.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "host_call.h"

extern "C" int cudaGetLastError();

namespace emulator {
namespace {

using c10::DispatchKeySet;
using c10::OperatorHandle;

// As Treatment in operators.py.
enum Treatment { kComputed, kComputedInOwnType, kShapedByValues, kGuarded };

constexpr DispatchKeySet kAboveKernels = c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                         c10::autocast_dispatch_keyset | c10::python_ks;

// These libraries look for a real driver, and fail to start.
bool blames_a_library(const std::string& message) {
  for (const char* name : {"CUDNN_STATUS", "cuFFT error", "CUSOLVER_STATUS", "cusparse"}) {
    if (message.find(name) != std::string::npos) return true;
  }
  return false;
}

c10::Device device_of(const Stack& arguments) {
  c10::Device device(c10::kCUDA);
  for_each_tensor(arguments, [&](const Tensor& tensor) {
    if (tensor.is_cuda()) device = tensor.device();
  });
  return device;
}

bool all_have_values(c10::ArrayRef<IValue> values) {
  bool small = true;
  for_each_tensor(values, [&](const Tensor& tensor) {
    small &= tensor.numel() <= kMaxElementsWithValues;
  });
  return small;
}

// A function of the CUDA generator's state, so that restoring that state repeats the numbers.
uint64_t seed_for(const Stack& arguments) {
  at::Generator generator = at::globalContext().defaultGenerator(device_of(arguments));
  for (const IValue& argument : arguments) {
    if (argument.isGenerator() && argument.toGenerator().device().is_cuda()) {
      generator = argument.toGenerator();
    }
  }
  uint64_t offset = is_capturing() ? 0 : generator.get_offset();
  // The CPU's generator reads only the low 32 bits of its seed.
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  return (generator.current_seed() * kGoldenRatio + offset) * kGoldenRatio >> 32;
}

class CpuSeedGuard {
 public:
  explicit CpuSeedGuard(uint64_t seed) { generator_.set_current_seed(seed); }
  ~CpuSeedGuard() { generator_.set_state(state_); }

 private:
  at::Generator generator_ = at::detail::getDefaultCPUGenerator();
  Tensor state_ = generator_.get_state();
};

class EmulatedKernel : public c10::OperatorKernel {
 public:
  EmulatedKernel(const OperatorHandle& op, c10::DispatchKey key, Treatment treatment,
                 std::optional<OperatorHandle> twin)
      : real_(op.getComputedKernelForDispatchKey(key)),
        treatment_(treatment),
        twin_(twin),
        is_random_(op.hasTag(at::Tag::nondeterministic_seeded)),
        output_size_(op.schema().argumentIndexWithName("output_size")) {}

  void operator()(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    if (treatment_ == kShapedByValues && !is_told_its_shape(op, *stack)) {
      compute_shapes_and_values(op, stack);
    } else if (in_dry_run()) {
      real_.callBoxed(op, keys, stack);
    } else if (treatment_ == kGuarded) {
      run_real_kernel(op, keys, stack);
    } else {
      dry_run_and_compute(op, keys, stack);
    }
  }

 private:
  bool is_told_its_shape(const OperatorHandle& op, const Stack& stack) const {
    size_t first = stack.size() - op.schema().arguments().size();
    return output_size_ && !stack[first + *output_size_].isNone();
  }

  // Nobody reads what a twin leaves out, or a gradient that CUDA makes without being asked.
  bool may_omit_results(const OperatorHandle& op) const {
    return twin_ || op.schema().argumentIndexWithName("output_mask");
  }

  // Outside a dry run, this suits kernels that only call other operators. Any launch is refused.
  void run_real_kernel(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) const {
    long refused_before = refusals().total;
    try {
      real_.callBoxed(op, keys, stack);
    } catch (const c10::NotImplementedError&) {
      throw;
    } catch (const std::exception& error) {
      if (blames_a_library(error.what())) refuse(op, "it needs cuDNN, cuFFT, cuSOLVER or cuSPARSE");
      if (refusals().total == refused_before) throw;
    }
    if (refusals().total != refused_before) {
      cudaGetLastError();  // Or the next operator would fail too.
      refuse(op, "it launches a kernel and has no CPU twin");
    }
  }

  void dry_run_and_compute(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) const {
    count(kOperators);
    const auto& schema = op.schema();
    Stack arguments(stack->end() - schema.arguments().size(), stack->end());
    uint64_t seed = is_random_ ? seed_for(arguments) : 0;
    {
      in_dry_run() = true;
      auto leave = c10::make_scope_exit([] { in_dry_run() = false; });
      run_real_kernel(op, keys, stack);
    }
    size_t returns = schema.returns().size();
    IValue* results = stack->data() + stack->size() - returns;
    if (memory_only() && !(all_have_values(arguments) && all_have_values({results, returns}))) {
      return;
    }
    try {
      c10::impl::ExcludeDispatchKeyGuard below(kAboveKernels);
      std::optional<CpuSeedGuard> seeded;
      if (is_random_) seeded.emplace(seed);
      HostCall call(op, arguments, /*widen=*/treatment_ == kComputed);
      const Stack& values = call.run(twin_ ? *twin_ : op, /*resize_outputs=*/false);
      for (size_t index = 0; index < returns; index++) {
        if (!schema.returns()[index].alias_info()) fill(op, call, results[index], values[index]);
      }
    } catch (const std::exception&) {
      // Without values, an index may be anything.
      if (!memory_only()) throw;
    }
  }

  void fill(const OperatorHandle& op, const HostCall& call, IValue& result,
            const IValue& values) const {
    if (result.isTensorList()) {
      for (size_t index = 0; index < result.toListRef().size(); index++) {
        call.store(result.toListRef()[index].toTensor(), values.toListRef()[index].toTensor());
      }
    } else if (!result.isTensor()) {
      if (!result.isNone()) result = values;
    } else if (result.toTensor().defined()) {
      if (values.isTensor() && values.toTensor().defined()) {
        call.store(result.toTensor(), values.toTensor());
      } else if (!may_omit_results(op) && result.toTensor().numel() > 0) {
        refuse(op, "the CPU's kernel lacks one of its results");
      }
    }
  }

  // A dry run would size the results by garbage, so there is none, and no scratch memory either.
  void compute_shapes_and_values(const OperatorHandle& op, Stack* stack) const {
    if (!in_dry_run()) count(kOperators);
    count(kLaunches);
    const auto& schema = op.schema();
    Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
    c10::Device device = device_of(arguments);
    c10::impl::ExcludeDispatchKeyGuard below(kAboveKernels);
    // The real kernel waits for the size. cudaDeviceSynchronize would escape the sync debug mode.
    at::empty({}, device).item();
    HostCall call(op, arguments, /*widen=*/false);
    const Stack& values = call.run(op, /*resize_outputs=*/true);
    auto to_device = [&](const Tensor& host) {
      auto options = host.options().device(device);
      Tensor result = at::empty_strided(host.sizes(), host.strides(), options);
      call.store(result, host);
      return result;
    };
    size_t first_output = arguments.size() - values.size();
    for (size_t index = 0; index < values.size(); index++) {
      bool is_output = schema.returns()[index].alias_info();
      stack->push_back(is_output ? arguments[first_output + index]
                                 : map_tensors(values[index], to_device));
    }
  }

  const c10::SafeKernelFunction real_;
  const Treatment treatment_;
  const std::optional<OperatorHandle> twin_;
  const bool is_random_;
  const std::optional<int> output_size_;
};

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

OperatorHandle find_operator(const std::string& full_name) {
  size_t dot = full_name.find('.');
  std::string overload = dot == std::string::npos ? "" : full_name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(full_name.substr(0, dot).c_str(),
                                                        overload.c_str());
}

}  // namespace

// `twin` names the operator that computes the values, or is null for the CPU kernel of `name`.
extern "C" void emulator_wrap(const char* name, const char* key_name, Treatment treatment,
                              const char* twin) {
  static auto* library =
      new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  IgnoreWarnings ignore;  // Of overriding a kernel.
  c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  c10::DispatchKey key = c10::parseDispatchKey(key_name);
  auto twin_op = twin ? std::optional(find_operator(twin)) : std::nullopt;
  auto kernel = std::make_unique<EmulatedKernel>(find_operator(name), key, treatment, twin_op);
  library->impl(name,
                torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
}

}  // namespace emulator
