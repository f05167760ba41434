// One call of a CPU kernel on the memory of CUDA tensors.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "card.h"

namespace emulator {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

[[noreturn]] inline void refuse(const c10::OperatorHandle& op, const std::string& reason) {
  C10_THROW_ERROR(NotImplementedError, cannot_compute(toString(op.operator_name()), reason));
}

template <class Visit>
void for_each_tensor(c10::ArrayRef<IValue> values, const Visit& visit) {
  for (const IValue& value : values) {
    if (value.isList()) for_each_tensor(value.toListRef(), visit);
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  }
}

template <class Convert>
IValue map_tensors(const IValue& value, const Convert& convert) {
  if (value.isTensor() && value.toTensor().defined()) return convert(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList converted(value.toList().elementType());
  for (const IValue& item : value.toListRef()) converted.push_back(map_tensors(item, convert));
  return converted;
}

// A CPU tensor over the same memory.
inline Tensor host_alias(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  c10::DataPtr memory(const_cast<void*>(tensor.storage().data()), c10::kCPU);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(memory));
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

inline bool is_half(c10::ScalarType type) { return type == c10::kHalf || type == c10::kBFloat16; }

inline bool is_dtype(const c10::Argument& formal) {
  c10::TypePtr type = formal.real_type();
  if (auto* optional = type->castRaw<c10::OptionalType>()) type = optional->getElementType();
  return type->kind() == c10::TypeKind::ScalarTypeType;
}

inline bool is_written(const c10::Argument& formal) {
  // Batch norm's schemas do not declare that it updates its statistics.
  if (formal.name() == "running_mean" || formal.name() == "running_var") return true;
  return formal.alias_info() && formal.alias_info()->isWrite();
}

class HostCall {
 public:
  // With `widen`, half types are computed in float32 and rounded when stored, as most CUDA kernels
  // do. On the CPU that is also faster, and more operators support it.
  HostCall(const c10::OperatorHandle& op, const Stack& arguments, bool widen)
      : op_(op), widen_(widen) {
    const auto& formals = op.schema().arguments();
    stack_.reserve(formals.size());
    for (size_t index = 0; index < formals.size(); index++) {
      stack_.push_back(to_host(formals[index], arguments[index]));
    }
  }

  // Updates the arguments that the operator writes to, and returns the CPU's results.
  const Stack& run(const c10::OperatorHandle& kernel, bool resize_outputs) {
    kernel.callBoxed(stack_);
    for (auto& [target, values] : written_) {
      if (resize_outputs) target.resize_(values.sizes());
      store(target, values);
    }
    return stack_;
  }

  void store(const Tensor& target, const Tensor& values) const {
    if (target.numel() == 0) return;  // A by-product that only the CPU's kernel has.
    if (target.numel() != values.numel()) {
      refuse(op_, c10::str("a result has shape ", target.sizes(), " on CUDA but ", values.sizes(),
                           " on the CPU"));
    }
    Tensor alias = host_alias(target);
    if (alias.const_data_ptr() != values.const_data_ptr()) {
      alias.copy_(alias.sizes() == values.sizes() ? values : values.reshape(alias.sizes()));
    } else if (alias.strides() != values.strides()) {
      alias.copy_(values.reshape(alias.sizes()).clone());  // The kernel chose its own layout.
    }
  }

 private:
  IValue to_host(const c10::Argument& formal, const IValue& value) {
    if (value.isDevice()) return c10::Device(c10::kCPU);
    if (value.isGenerator()) return IValue();  // The wrapper seeds the default generator.
    if (widen_ && value.isBool() && formal.name() == "half_to_float") return false;
    if (widen_ && value.isInt() && is_dtype(formal) && is_half(value.toScalarType())) {
      return c10::kFloat;
    }
    return map_tensors(value, [&](const Tensor& tensor) {
      Tensor host = host_alias(tensor);
      if (widen_ && is_half(host.scalar_type())) host = host.to(c10::kFloat);
      if (formal.is_out() && host.numel() == 0) host = host.clone();  // An alias cannot grow.
      if (is_written(formal)) written_.emplace_back(tensor, host);
      return host;
    });
  }

  const c10::OperatorHandle& op_;
  const bool widen_;
  Stack stack_;
  std::vector<std::pair<Tensor, Tensor>> written_;
};

}  // namespace emulator
