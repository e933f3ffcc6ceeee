// What torch needs to know of a device: its memory, its one stream, and that it exists.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <cstdint>

// The fields are documented in counters.py, which reads them in this order.
struct Counters {
  std::atomic<int64_t> used, peak, limit, reads, read_bytes, dead;
};

extern "C" {
Counters standin_counters;
}

namespace standin {

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);

// Host memory that counts towards `used` for as long as it lives.
class Block {
 public:
  explicit Block(int64_t bytes) : bytes_(bytes), data_(c10::alloc_cpu(bytes)) {
    const int64_t used = standin_counters.used += bytes_;
    int64_t peak = standin_counters.peak;
    while (peak < used && !standin_counters.peak.compare_exchange_weak(peak, used)) {
    }
  }
  Block(const Block&) = delete;
  ~Block() {
    c10::free_cpu(data_);
    standin_counters.used -= bytes_;
  }
  void* data() const { return data_; }

 private:
  const int64_t bytes_;
  void* const data_;
};

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const int64_t limit = standin_counters.limit, wanted = standin_counters.used + static_cast<int64_t>(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, limit == 0 || wanted <= limit,
                     "CUDA out of memory. The stand-in has ", limit, " bytes, and ", wanted, " are needed.");
    auto* block = new Block(bytes);
    return {block->data(), block, [](void* owner) { delete static_cast<Block*>(owner); }, kDevice};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

// Every kernel has finished when it returns, so streams and events never have to wait.
struct DeviceGuard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(kDevice); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

// With these, torch takes the device for an accelerator, and runs its backward passes on a thread of their own.
struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

}  // namespace standin
