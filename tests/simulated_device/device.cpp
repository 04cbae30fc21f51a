// An accelerator in host memory, registered as torch's PrivateUse1 device.
//
// Each operator runs at once, by the CPU's kernel. Beside that, the device keeps the books that a
// GPU's timeline would show: launches, waits of the host, and streams that race or stall.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

namespace {

using at::Tensor;
using c10::DeviceIndex;
using c10::IValue;
using c10::Stream;

constexpr auto TYPE = c10::DeviceType::PrivateUse1;
constexpr size_t GRANULE = 512;  // CUDA's allocator rounds each block up to this
const c10::Device DEVICE(TYPE, 0);

// ---------------------------------------------------------------------------------- The books

enum Counter {
  LAUNCHES, RACES, STALLS, PINNED_BYTES, PINNED_ALLOCATIONS,
  LIVE, PEAK, CAPACITY,
  HIGHEST,  // a second peak, which only the tests can reset
  COUNTERS
};
std::atomic<int64_t> counters[COUNTERS];
void (*on_wait)() = nullptr;

using Ticks = std::map<c10::StreamId, int64_t>;  // a moment for each stream

struct Timeline {
  std::mutex lock;
  int64_t now = 0;
  int64_t finished = 0;  // the host has waited for all work up to this tick
  Ticks last_launch;
  std::map<c10::StreamId, Ticks> awaited;
};
Timeline& timeline = *new Timeline;  // never destroyed, since tensors may outlive static objects
thread_local c10::StreamId current_stream = 0;

struct Block {
  void* memory;
  int64_t size;
  c10::StreamId owner;
  Ticks reads, writes;
  std::set<c10::StreamId> recorded;  // the allocator waits for these before it reuses the block
};

void host_waits() {
  {
    std::lock_guard guard(timeline.lock);
    timeline.finished = timeline.now;
  }
  if (on_wait) on_wait();
}

void launch(int64_t count = 1) {
  std::lock_guard guard(timeline.lock);
  counters[LAUNCHES] += count;
  timeline.last_launch[current_stream] = ++timeline.now;
}

// Two streams race if one writes memory that the other uses, and neither waits for the other.
void note_use(Block& block, c10::StreamId stream, bool is_write) {
  std::lock_guard guard(timeline.lock);
  auto check = [&](const Ticks& earlier) {
    for (auto [other, tick] : earlier) {
      auto safe_until = std::max(timeline.finished, timeline.awaited[stream][other]);
      counters[RACES] += other != stream && tick > safe_until;
    }
  };
  check(block.writes);
  if (is_write) check(block.reads);
  (is_write ? block.writes : block.reads)[stream] = ++timeline.now;
}

// ------------------------------------------------------------------------------------- Memory

void free_block(void* context) {
  auto* block = static_cast<Block*>(context);
  for (auto stream : block->recorded) {
    block->reads.erase(stream);
    block->writes.erase(stream);
  }
  note_use(*block, block->owner, true);  // its stream may reuse it at once
  c10::reportMemoryUsageToProfiler(block->memory, -block->size, 0, 0, DEVICE);
  counters[LIVE] -= block->size;
  std::free(block->memory);
  delete block;
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, DEVICE};
    static std::atomic<int> garbage;
    int64_t size = (bytes + GRANULE - 1) / GRANULE * GRANULE;
    TORCH_CHECK_WITH(OutOfMemoryError, !counters[CAPACITY] || counters[LIVE] + size <= counters[CAPACITY],
                     "sim out of memory. Tried to allocate ", size, " bytes");
    auto* block = new Block{std::aligned_alloc(GRANULE, size), size, current_stream};
    std::memset(block->memory, ++garbage, size);  // unwritten memory is never the same twice
    note_use(*block, current_stream, true);       // earlier kernels may still be using it
    counters[PEAK] = std::max<int64_t>(counters[PEAK], counters[LIVE] += size);
    counters[HIGHEST] = std::max<int64_t>(counters[HIGHEST], counters[LIVE]);
    c10::reportMemoryUsageToProfiler(block->memory, size, 0, 0, DEVICE);
    return {block->memory, block, &free_block, DEVICE};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
};
DeviceAllocator& allocator = *new DeviceAllocator;
REGISTER_ALLOCATOR(TYPE, &allocator);

// As CUDA's does, it rounds up to a power of two.
struct PinnedAllocator : c10::Allocator {
  static inline auto& blocks = *new std::map<const char*, size_t>;

  c10::DataPtr allocate(size_t bytes) override {
    size_t size = GRANULE;
    while (size < bytes) size *= 2;
    void* memory = std::aligned_alloc(GRANULE, size);
    std::lock_guard guard(timeline.lock);
    blocks[static_cast<char*>(memory)] = size;
    counters[PINNED_BYTES] += size;
    counters[PINNED_ALLOCATIONS]++;
    return {memory, memory, &release, c10::kCPU};
  }
  static void release(void* memory) {
    std::lock_guard guard(timeline.lock);
    counters[PINNED_BYTES] -= blocks.extract(static_cast<char*>(memory)).mapped();
    std::free(memory);
  }
  static bool holds(const void* pointer) {
    std::lock_guard guard(timeline.lock);
    auto* address = static_cast<const char*>(pointer);
    auto after = blocks.upper_bound(address);
    return after != blocks.begin() && address < std::prev(after)->first + std::prev(after)->second;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
};

bool is_on_device(const Tensor& tensor) { return tensor.defined() && tensor.device() == DEVICE; }

Block* block_of(const Tensor& tensor) {
  return tensor.storage().data_ptr().cast_context<Block>(&free_block);
}

// A CPU tensor on the same memory, for a kernel that reads or writes it.
Tensor on_host(const Tensor& tensor, bool is_written) {
  if (!is_on_device(tensor)) return tensor;
  if (auto* block = block_of(tensor)) note_use(*block, current_stream, is_written);
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                       c10::DataPtr(tensor.storage().mutable_data(), c10::kCPU),
                       c10::GetCPUAllocator(), true);
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

void grow(const c10::Storage& storage, size_t bytes) {
  auto memory = allocator.allocate(bytes);
  if (auto kept = std::min(bytes, storage.nbytes())) std::memcpy(memory.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

// --------------------------------------------------------------------- Streams and generators

struct Event {
  c10::StreamId stream;
  int64_t tick, last_launch;
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  static Stream stream(c10::StreamId id) { return Stream(Stream::UNSAFE, DEVICE, id); }

  c10::DeviceType type() const override { return TYPE; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  Stream getStream(c10::Device) const override { return stream(current_stream); }
  Stream getDefaultStream(c10::Device) const override { return stream(0); }
  Stream getNewStream(c10::Device, int) const override {
    static std::atomic<c10::StreamId> made;
    return stream(++made);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }

  void record(void** event, const Stream& on, DeviceIndex, c10::EventFlag) const override {
    std::lock_guard guard(timeline.lock);
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {on.id(), timeline.now, timeline.last_launch[on.id()]};
  }
  // The default stream stalls if it waits for work that it has had no launch to overlap with.
  void block(void* recorded, const Stream& waiting) const override {
    if (!recorded) return;
    std::lock_guard guard(timeline.lock);
    auto& event = *static_cast<Event*>(recorded);
    auto& awaited = timeline.awaited[waiting.id()][event.stream];
    counters[STALLS] += waiting.id() == 0 && event.stream != 0 &&
                        event.last_launch > std::max(awaited, timeline.last_launch[0]);
    awaited = std::max(awaited, event.tick);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { host_waits(); }
  void synchronizeStream(const Stream&) const override { host_waits(); }
  void synchronizeDevice(DeviceIndex) const override { host_waits(); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct DeviceGenerator : at::CPUGeneratorImpl {
  DeviceGenerator() {
    device_ = DEVICE;
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  }
};
at::Generator& default_generator = *new at::Generator(at::make_generator<DeviceGenerator>());

// Lends a device generator's state to the CPU's generator, which the CPU's kernels draw from.
struct Drawing {
  at::Generator device, host = at::detail::getDefaultCPUGenerator();

  explicit Drawing(at::Generator generator) : device(generator) { swap(); }
  ~Drawing() { swap(); }
  void swap() {
    auto state = host.get_state();
    host.set_state(device.get_state());
    device.set_state(state);
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::holds(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* pinned = new PinnedAllocator;
    return pinned;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    grow(storage, bytes);
  }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator; }
  // The first that Python asks for is the default one.
  at::Generator getNewGenerator(DeviceIndex) const override {
    static bool is_first = true;
    return std::exchange(is_first, false) ? default_generator : at::make_generator<DeviceGenerator>();
  }
};
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

// ---------------------------------------------------------------------------------- Operators

const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

// Autograd, autocast and Python's modes must not see the CPU operators within a kernel.
struct WithinKernel {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard below_the_rest{
      c10::autocast_dispatch_keyset | c10::python_ks};
};

Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout> = {},
                     std::optional<at::Device> = {}, std::optional<bool> = {}) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, KEYS,
                                           c10::dtype_or_default(dtype));
}

void lay_out(const Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset) {
  auto* impl = tensor.unsafeGetTensorImpl();
  if (strides.size() == sizes.size()) {
    impl->set_sizes_and_strides(sizes, strides, offset);
  } else {
    impl->set_sizes_contiguous(sizes);
    impl->set_storage_offset(offset);
  }
  auto needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                 tensor.itemsize(), offset);
  if (needed > tensor.storage().nbytes()) grow(tensor.storage(), needed);
}

const Tensor& resize(const Tensor& tensor, at::IntArrayRef sizes,
                     std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) lay_out(tensor, sizes, {}, tensor.storage_offset());
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

Tensor& set_view(Tensor& tensor, c10::Storage storage, int64_t offset, at::IntArrayRef sizes,
                 at::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  lay_out(tensor, sizes, strides, offset);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage) {
  return set_view(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {1});
}

Tensor& set_tensor(Tensor& tensor, const Tensor& source) {
  return set_view(tensor, source.storage(), source.storage_offset(), source.sizes(),
                  source.strides());
}

void record_stream(Tensor& tensor, Stream stream) {
  if (auto* block = block_of(tensor)) block->recorded.insert(stream.id());
}

void move_values(const Tensor& to, const Tensor& from) {
  WithinKernel guard;
  on_host(to, true).copy_(on_host(from, false));
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  launch();
  move_values(to, from);
  if (from.is_cpu() || to.is_cpu()) {
    // CUDA stages a small upload from pageable memory, and otherwise waits for the copy.
    const auto& host = from.is_cpu() ? from : to;
    bool is_staged = from.is_cpu() && from.nbytes() <= 64 * 1024;
    if (!non_blocking || !(is_staged || PinnedAllocator::holds(host.data_ptr()))) host_waits();
  }
  return to;
}

// CUDA takes 64 tensors or more in one launch, if they are alike enough for its fast path.
int64_t launches_for(size_t tensors, bool are_alike) {
  return are_alike ? (tensors + 63) / 64 : tensors;
}

void copy_each(at::TensorList to, at::TensorList from, bool) {
  bool are_alike = true;
  for (size_t i = 0; i < to.size(); i++) {
    are_alike &= is_on_device(to[i]) && is_on_device(from[i]) && to[i].dtype() == to[0].dtype() &&
                 from[i].dtype() == to[0].dtype() && to[i].is_non_overlapping_and_dense() &&
                 to[i].sizes() == from[i].sizes() && to[i].strides() == from[i].strides();
    move_values(to[i], from[i]);
  }
  launch(launches_for(to.size(), are_alike));
}

Tensor on_device(const Tensor& result) {
  if (!result.defined()) return result;
  bool is_plain = result.is_non_overlapping_and_dense() && !result._is_zerotensor();
  auto source = is_plain ? result : result.clone();
  auto tensor = empty_strided(source.sizes(), source.strides(), source.scalar_type());
  if (tensor.numel()) std::memcpy(tensor.data_ptr(), source.data_ptr(), source.nbytes());
  return tensor;
}

template <typename Function>
IValue map_tensors(const IValue& value, Function function) {
  if (value.isTensor()) return function(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), function));
  return list;
}

// The host must learn their result, or its size.
const std::set<std::string> WAITING = {
    "aten::_local_scalar_dense", "aten::equal",    "aten::nonzero",           "aten::masked_select",
    "aten::_unique2",            "aten::bincount", "aten::repeat_interleave", "aten::unique_dim"};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  const auto first = stack->size() - schema.arguments().size();
  const bool is_indexing = name == "aten::index" || name == "aten::_index_put_impl_";
  bool waits = WAITING.count(name);
  int64_t launches = 1;
  auto generator = default_generator;
  std::vector<std::pair<Tensor, Tensor>> written;  // on the device, and on the host

  WithinKernel guard;
  for (size_t i = 0; i < schema.arguments().size(); i++) {
    auto& value = (*stack)[first + i];
    const auto* alias = schema.arguments()[i].alias_info();
    const bool is_written = alias && alias->isWrite();
    if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (value.isGenerator()) {
      generator = std::exchange(value, IValue()).toGenerator();
      TORCH_CHECK(generator.device() == DEVICE, "Expected a 'sim' device type for generator");
    } else if (name == "aten::cat" && i == 0) {
      auto parts = value.toTensorVector();
      auto is_alike = [&](const Tensor& part) { return part.dtype() == parts[0].dtype(); };
      launches = launches_for(parts.size(), std::all_of(parts.begin(), parts.end(), is_alike));
    }
    value = map_tensors(value, [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      if (is_indexing && i == 1) {
        waits |= tensor.is_cpu() || tensor.scalar_type() == at::kBool;
      } else {
        TORCH_CHECK(is_on_device(tensor) || tensor.dim() == 0,
                    "Expected all tensors to be on the same device, in ", name);
      }
      auto host = on_host(tensor, is_written);
      if (is_written && is_on_device(tensor)) written.emplace_back(tensor, host);
      return host;
    });
  }

  launch(launches);
  {
    std::optional<Drawing> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator);
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  // cuDNN's choice among kernels that round differently is made, and kept, by each thread.
  if (name == "aten::convolution" && at::globalContext().benchmarkCuDNN()) {
    static std::atomic<int> threads;
    thread_local int choice = ++threads;
    stack->back().toTensor().mul_(1 + choice * 0x1p-20);
  }

  for (auto& [tensor, host] : written) {
    if (host.sizes() != tensor.sizes() || host.data_ptr() != tensor.data_ptr()) {  // a resized `out`
      auto values = host.clone();
      lay_out(tensor, host.sizes(), host.strides(), host.storage_offset());
      move_values(tensor, values);
    }
  }
  for (auto i = first; i < stack->size(); i++) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) {
      for (auto& [tensor, host] : written) {
        if (result.is_same(host)) return tensor;
      }
      return on_device(result);
    });
  }
  if (waits) host_waits();
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("set_.source_Tensor", set_tensor);
  library.impl("record_stream", record_stream);
  library.impl("_copy_from", copy);
  library.impl("_foreach_copy_", copy_each);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  // For a device that it does not know, torch would refuse these or split them into many.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

}  // namespace

extern "C" {
int64_t sim_counter(int which) { return counters[which]; }
void sim_set_counter(int which, int64_t value) { counters[which] = value; }
void sim_forget_races(int count) { counters[RACES] -= count; }
void sim_launch() { launch(); }
void sim_on_wait(void (*callback)()) { on_wait = callback; }
}
