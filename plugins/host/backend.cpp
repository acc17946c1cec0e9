#include "plugins/host/backend.hpp"

#include <algorithm>
#include <bit>

namespace kernlet::plugin {
namespace {

using kernels::Report;
static_assert(sizeof(Report) == sizeof(kl_report) && Report::kBadData == KL_BAD_DATA &&
              +Report::kNotFinite == KL_CAUSE_NOT_FINITE && +Report::kTooLarge == KL_CAUSE_TOO_LARGE &&
              +Report::kBadTable == KL_CAUSE_BAD_TABLE && +Report::kBadIndex == KL_CAUSE_BAD_INDEX &&
              +Report::kBadOrder == KL_CAUSE_BAD_ORDER && +Report::kBadCounts == KL_CAUSE_BAD_COUNTS &&
              +Report::kFirstOfAddon == KL_FIRST_ADDON_CAUSE);

// The driver's functions that are used here have had one form since this version.
constexpr int kSymbolVersion = 12000;

std::vector<const KernelInfo*> kernels_within(const Recipe& recipe, u32 shared_bytes) {
  std::vector<const KernelInfo*> kernels;
  for (const KernelTable* family : recipe.families) {
    std::ranges::copy_if(*family, std::back_inserter(kernels), [&](const KernelInfo* kernel) {
      return kernel->shared_bytes <= std::min(shared_bytes, recipe.shared_bytes);
    });
  }
  return kernels;
}

}  // namespace

template <class Function>
Function* Backend::find(const char* name) const {
  void* function = host_.driver_symbol(host_.self, name, kSymbolVersion);
  if (function == nullptr) throw Failure{KL_NO_BACKEND, std::string("the NVIDIA driver lacks ") + name + "; update it"};
  return reinterpret_cast<Function*>(function);
}

Backend::Backend(const kl_host& host)
    : host_(host),
      error_name_(find<decltype(cuGetErrorName)>("cuGetErrorName")),
      load_library_(find<decltype(cuLibraryLoadData)>("cuLibraryLoadData")),
      unload_library_(find<decltype(cuLibraryUnload)>("cuLibraryUnload")),
      get_kernel_(find<decltype(cuLibraryGetKernel)>("cuLibraryGetKernel")),
      get_function_(find<decltype(cuKernelGetFunction)>("cuKernelGetFunction")),
      set_attribute_(find<decltype(cuFuncSetAttribute)>("cuFuncSetAttribute")),
      launch_(find<decltype(cuLaunchKernelEx)>("cuLaunchKernelEx")),
      encode_map_(find<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled")),
      code_(code_for(host)),
      kernels_(kernels_within(recipe(), host.shared_bytes)),
      functions_(kernels_.size()) {
  for (uint32_t index = 0; index < kernels_.size(); ++index) {
    const char* operation = kernels_[index]->operation;
    by_operation_[operation != kHelper ? operation : ""].push_back(index);
  }
}

Backend::~Backend() {
  for (const auto& [image, library] : libraries_) unload_library_(library);
}

void Backend::fail(CUresult result, const char* action, const char* subject) const {
  const char* name = nullptr;
  if (error_name_(result, &name) != CUDA_SUCCESS || name == nullptr) name = "an error";
  std::string message =
      std::string(action) + " " + subject + " failed with " + name + " (" + std::to_string(result) + ")";
  if (result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_NO_BINARY_FOR_GPU) {
    message += ": the driver rejects the plugin's code; update the NVIDIA driver, or reinstall the plugin";
  }
  throw Failure{host_.driver_status(host_.self, result), message};
}

CUlibrary Backend::load_module(const KernelInfo& kernel) {
  const void* image = code_->image_for(kernel);
  if (const auto known = libraries_.find(image); known != libraries_.end()) return known->second;
  CUlibrary loaded = nullptr;
  check(load_library_(&loaded, image, nullptr, nullptr, 0, nullptr, nullptr, 0), "loading module", kernel.module);
  return libraries_[image] = loaded;
}

void Backend::load_all() {
  code_->prepare(kernels_);
  for (uint32_t index = 0; index < kernels_.size(); ++index) load(index);
}

CUfunction Backend::load(uint32_t index) {
  CUfunction function = functions_[index].load(std::memory_order_acquire);
  if (function != nullptr) return function;

  const std::lock_guard lock(loading_);
  const KernelInfo& kernel = *kernels_[index];
  CUkernel handle = nullptr;
  check(get_kernel_(&handle, load_module(kernel), kernel.name), "finding", kernel.name);
  check(get_function_(&function, handle), "loading", kernel.name);
  if (kernel.shared_bytes > 0) {  // A function belongs to one device, and so does this setting.
    check(set_attribute_(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                         static_cast<int>(kernel.shared_bytes)),
          "reserving shared memory for", kernel.name);
  }
  functions_[index].store(function, std::memory_order_release);
  return function;
}

std::span<const uint32_t> Backend::kernels_of(std::string_view operation) const {
  const auto found = by_operation_.find(operation);
  return found != by_operation_.end() ? found->second : std::span<const uint32_t>();
}

uint32_t Backend::helper(std::string_view function) const {
  for (const uint32_t index : kernels_of("")) {
    if (kernels_[index]->function == function) return index;
  }
  throw Failure{KL_INTERNAL, "the recipe has no kernel of " + std::string(function)};
}

void Backend::launch(uint32_t index, i64 blocks, const void* arguments, void* stream, const Launch& how) {
  const KernelInfo& kernel = *kernels_[index];
  if (blocks > INT32_MAX) throw Failure{KL_UNSUPPORTED, std::string("the operands are too large for ") + kernel.name};
  CUlaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (how.use_pdl && recipe().has_pdl) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (how.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {how.cluster, 1, 1};
  }
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(kernel.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = kernel.shared_bytes,
                              .hStream = static_cast<CUstream>(stream),
                              .attrs = attributes,
                              .numAttrs = count};
  void* parameters[] = {const_cast<void*>(arguments)};
  check(launch_(&config, load(index), parameters, nullptr), "launching", kernel.name);
}

kernels::TensorMap Backend::encode_tensor_map(const TmaMatrices& matrices, const TmaBox& box) const {
  const auto wide = [](i64 value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t extents[] = {wide(matrices.columns), wide(matrices.rows), wide(matrices.count)};
  const cuuint64_t pitches[] = {wide(matrices.pitch), wide(matrices.pitch * (matrices.count > 1 ? matrices.rows : 1))};
  const cuuint32_t box_extents[] = {static_cast<cuuint32_t>(box.bytes / matrices.value_bytes),
                                    static_cast<cuuint32_t>(box.rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const CUtensorMapDataType types[] = {CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                       CU_TENSOR_MAP_DATA_TYPE_UINT32};
  const auto swizzle = !box.swizzles                       ? CU_TENSOR_MAP_SWIZZLE_NONE
                       : box.bytes == kernels::kKTileBytes ? CU_TENSOR_MAP_SWIZZLE_128B
                                                           : CU_TENSOR_MAP_SWIZZLE_64B;
  const auto promotion =
      matrices.are_quantized ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  CUtensorMap map{};
  check(encode_map_(&map, types[matrices.value_bytes / 2], 3, const_cast<void*>(matrices.data), extents, pitches,
                    box_extents, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encoding", "a tensor map");
  return std::bit_cast<kernels::TensorMap>(map);
}

}  // namespace kernlet::plugin
