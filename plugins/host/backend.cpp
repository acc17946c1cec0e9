#include "plugins/host/backend.hpp"

#include <algorithm>
#include <bit>

namespace kernlet::plugin {
namespace {

// The functions used here have had one form since this version.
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
      functions_(kernels_.size()) {}

Backend::~Backend() {
  for (const auto& [image, library] : libraries_) unload_library_(library);
}

void Backend::check(CUresult result, const char* action, const char* subject) const {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  if (error_name_(result, &name) != CUDA_SUCCESS || name == nullptr) name = "an error";
  std::string message =
      std::string(action) + " " + subject + " failed with " + name + " (" + std::to_string(result) + ")";
  if (result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_NO_BINARY_FOR_GPU) {
    message += ": the driver rejects the plugin's code; update the NVIDIA driver, or reinstall the plugin";
  }
  throw Failure{host_.driver_status(host_.self, result), message};
}

CUlibrary Backend::load_module(const KernelInfo& row) {
  const void* image = code_->image_for(row);
  if (const auto known = libraries_.find(image); known != libraries_.end()) return known->second;
  CUlibrary loaded = nullptr;
  check(load_library_(&loaded, image, nullptr, nullptr, 0, nullptr, nullptr, 0), "loading module", row.module);
  return libraries_[image] = loaded;
}

void Backend::warm(const char* operation) {
  const auto is_wanted = [&](const KernelInfo* row) {
    return operation == nullptr || std::string_view(row->operation) == operation;
  };
  std::vector<const KernelInfo*> wanted;
  std::ranges::copy_if(kernels_, std::back_inserter(wanted), is_wanted);
  code_->prepare(wanted);
  for (uint32_t kernel = 0; kernel < kernels_.size(); ++kernel) {
    if (is_wanted(kernels_[kernel])) load(kernel);
  }
}

CUfunction Backend::load(uint32_t kernel) {
  CUfunction function = functions_[kernel].load(std::memory_order_acquire);
  if (function != nullptr) return function;

  const std::lock_guard lock(loading_);
  const KernelInfo& row = *kernels_[kernel];
  CUkernel handle = nullptr;
  check(get_kernel_(&handle, load_module(row), row.name), "finding", row.name);
  check(get_function_(&function, handle), "loading", row.name);
  if (row.shared_bytes > 0) {  // A function belongs to one device, and so does this setting.
    check(set_attribute_(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, static_cast<int>(row.shared_bytes)),
          "reserving shared memory for", row.name);
  }
  functions_[kernel].store(function, std::memory_order_release);
  return function;
}

uint32_t Backend::helper(std::string_view function) const {
  return static_cast<uint32_t>(std::ranges::find(kernels_, function, &KernelInfo::function) - kernels_.begin());
}

void Backend::launch(uint32_t kernel, int64_t blocks, const void* arguments, void* stream, const Launch& how) {
  const KernelInfo& row = *kernels_[kernel];
  if (blocks > INT32_MAX) throw Failure{KL_UNSUPPORTED, std::string("the operands are too large for ") + row.name};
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
                              .blockDimX = static_cast<unsigned>(row.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = row.shared_bytes,
                              .hStream = static_cast<CUstream>(stream),
                              .attrs = attributes,
                              .numAttrs = count};
  void* parameters[] = {const_cast<void*>(arguments)};
  check(launch_(&config, load(kernel), parameters, nullptr), "launching", row.name);
}

kernels::TensorMap Backend::map_matrices(const Matrices& matrices, int box_rows, int box_bytes, bool swizzles) const {
  const auto wide = [](i64 value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t extents[] = {wide(matrices.columns), wide(matrices.rows), wide(matrices.count)};
  const cuuint64_t pitches[] = {wide(matrices.pitch), wide(matrices.pitch * (matrices.count > 1 ? matrices.rows : 1))};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_bytes / matrices.value_bytes),
                            static_cast<cuuint32_t>(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const CUtensorMapDataType types[] = {CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                       CU_TENSOR_MAP_DATA_TYPE_UINT32};
  const auto swizzle = !swizzles                           ? CU_TENSOR_MAP_SWIZZLE_NONE
                       : box_bytes == kernels::kKTileBytes ? CU_TENSOR_MAP_SWIZZLE_128B
                                                           : CU_TENSOR_MAP_SWIZZLE_64B;
  const auto ahead = matrices.are_packed ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  CUtensorMap map{};
  check(encode_map_(&map, types[matrices.value_bytes / 2], 3, const_cast<void*>(matrices.data), extents, pitches, box,
                    steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, ahead, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing", "a matrix");
  return std::bit_cast<kernels::TensorMap>(map);
}

}  // namespace kernlet::plugin
