// The stand-in's operators. Its memory is the host's, so nearly all of them are the CPU's kernels, run on an alias.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "device.h"

extern "C" {
c10::GeneratorImpl* standin_generator;  // That of device_module.py.
}

namespace standin {
namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

Allocator allocator;
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](auto part) { return text.find(part) != text.npos; });
}

// ---- Kernels and transfers

void fail_if_dead() {
  TORCH_CHECK(!standin_counters.dead, "CUDA error: device-side assert triggered");
}

// Marks the time that a kernel runs. What it hands to the CPU meanwhile is no transfer that a GPU would make.
struct RunningKernel {
  static inline thread_local int depth = 0;
  RunningKernel() {
    fail_if_dead();
    ++depth;
  }
  ~RunningKernel() { --depth; }
};

void count_read(int64_t bytes) {
  if (RunningKernel::depth == 0) {
    standin_counters.reads += 1;
    standin_counters.read_bytes += bytes;
  }
}

// A CPU tensor over the same memory, which it keeps alive. A kernel may resize it, and then works on a copy.
Tensor host_alias(const Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) {
    return tensor;
  }
  const c10::Storage& memory = tensor.storage();
  c10::DataPtr borrowed(memory.mutable_data(), new c10::Storage(memory),
                        [](void* owner) { delete static_cast<c10::Storage*>(owner); }, at::kCPU);
  c10::Storage storage({}, memory.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), /*resizable=*/true);
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

std::vector<Tensor> host_aliases(at::TensorList tensors) {
  std::vector<Tensor> aliases;
  std::ranges::transform(tensors, std::back_inserter(aliases), host_alias);
  return aliases;
}

Tensor on_device(const Tensor& tensor) {
  return tensor.defined() ? tensor.to(kDevice) : tensor;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool /*non_blocking*/) {
  fail_if_dead();
  if (target.is_cpu()) {
    count_read(source.nbytes());
  }
  // The fallback copies back what a kernel wrote, which through an alias is there already.
  const bool is_written = RunningKernel::depth > 0 && source.const_data_ptr() == target.const_data_ptr();
  if (!is_written) {
    host_alias(target).copy_(host_alias(source));
  }
  return target;
}

c10::Scalar read_scalar(const Tensor& tensor) {
  fail_if_dead();
  count_read(tensor.itemsize());
  return host_alias(tensor).item();
}

// ---- Memory

Tensor empty(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>, optional<c10::Device>,
             optional<bool> /*pinned*/, optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                     optional<c10::Device>, optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, c10::dtype_or_default(dtype));
}

void grow_storage_to_fit(const Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > storage.nbytes()) {
    c10::DataPtr larger = allocator.allocate(needed);
    std::copy_n(static_cast<const char*>(storage.data()), storage.nbytes(), static_cast<char*>(larger.get()));
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(needed);
  }
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<c10::MemoryFormat>) {
  if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    grow_storage_to_fit(tensor);
  }
  return tensor;
}

Tensor resize_and_copy_from(const Tensor& source, const Tensor& target) {
  return copy_from(source, target.is_cpu() ? target : resize(target, source.sizes(), std::nullopt), false);
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  grow_storage_to_fit(tensor);
  return tensor;
}

// ---- Convolutions, which torch leaves to each device, so that the CPU has no kernel of their name

Tensor convolution(const Tensor& input, const Tensor& weight, const optional<Tensor>& bias, IntArrayRef stride,
                   IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef output_padding,
                   int64_t groups) {
  TORCH_CHECK(input.device() == weight.device(), "Expected all tensors to be on the same device in a convolution");
  RunningKernel running;
  return on_device(at::convolution(host_alias(input), host_alias(weight), host_alias(bias.value_or(Tensor())), stride,
                                   padding, dilation, transposed, output_padding, groups));
}

std::tuple<Tensor, Tensor, Tensor> convolution_backward(
    const Tensor& gradient, const Tensor& input, const Tensor& weight, IntArrayRef stride, IntArrayRef padding,
    IntArrayRef dilation, bool transposed, IntArrayRef output_padding, int64_t groups, std::array<bool, 3> wanted) {
  RunningKernel running;
  const auto [of_input, of_weight, of_bias] =
      at::convolution_backward(host_alias(gradient), host_alias(input), host_alias(weight), gradient.sizes().slice(1, 1),
                               stride, padding, dilation, transposed, output_padding, groups, wanted);
  return {on_device(of_input), on_device(of_weight), on_device(of_bias)};
}

// ---- All other operators

// While this lives, the CPU's kernels draw from the device's generator, and leave the host's as it was.
struct DeviceRandomState {
  DeviceRandomState() { exchange(); }
  ~DeviceRandomState() { exchange(); }

  static void exchange() {
    c10::GeneratorImpl* host = at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl();
    const auto state = host->get_state();
    host->set_state(*standin_generator->get_state());
    standin_generator->set_state(*state);
  }
};

// As on CUDA, a number may stay on the host. So may indices, which come as a list and are not looked at.
void refuse_host_tensors(const c10::FunctionSchema& schema, const torch::jit::Stack& stack) {
  for (const c10::IValue& argument : torch::jit::last(stack, schema.arguments().size())) {
    if (argument.isTensor() && argument.toTensor().defined()) {
      TORCH_CHECK(!argument.toTensor().is_cpu() || argument.toTensor().dim() == 0,
                  "Expected all tensors to be on the same device in ", schema.name());
    }
  }
}

// The CPU raises for a bad index or probability. CUDA finds those inside the kernel, where it can only assert.
bool is_assert_on_cuda(std::string_view name, std::string_view message) {
  return contains_any(name, {"binary_cross_entropy", "nll_loss", "multinomial", "scatter", "gather", "index"}) &&
         contains_any(message, {"between 0 and 1", "out of bounds", "out of range in self", "probability"});
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  refuse_host_tensors(op.schema(), *stack);
  // The host has to wait for these: it needs their result, or its shape.
  if (contains_any(name, {"::equal", "::nonzero", "::masked_select", "unique"})) {
    count_read(sizeof(int64_t));
  }
  RunningKernel running;
  optional<DeviceRandomState> random_state;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    random_state.emplace();
  }
  try {
    at::native::cpu_fallback(op, stack);
  } catch (const c10::Error& error) {
    if (is_assert_on_cuda(name, error.msg())) {
      standin_counters.dead = 1;
      fail_if_dead();
    }
    throw;
  }
}

}  // namespace

REGISTER_ALLOCATOR(kType, &allocator)
C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_to_cpu", host_aliases);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", resize_and_copy_from);
  library.impl("_local_scalar_dense", read_scalar);

  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);

  // A view only changes sizes and strides, and the fallback would copy it.
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("view_as_real", at::native::view_as_real);

  // Their `out` variants, which the fallback would get, use the output as scratch space and warn of resizing it.
  library.impl("mse_loss", torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  library.impl("smooth_l1_loss", torch::CppFunction::makeFromBoxedFunction<&run_on_host>());

  library.impl("convolution_overrideable", convolution);
  library.impl("convolution_backward_overrideable", convolution_backward);
}

}  // namespace standin
