#include "plugins/jit/compiler.hpp"

#include <vector>

#include "core/base/system.hpp"
#include "plugins/jit/search.hpp"

namespace kernlet::plugin::jit {
namespace {

constexpr int kNoSuchFunction = -1;
constexpr int kHopper = 90;
constexpr int kOldestVersion = 12040;      // As oldest_nvcc in plugins/CMakeLists.txt.
constexpr int kFirstWithOwnCache = 12090;  // That cache would keep a second copy of everything.

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

template <class... Args>
int Compiler::call(const char* name, Args... arguments) const {
  void* function = system::symbol_in(library_, name);
  return function != nullptr ? reinterpret_cast<int (*)(Args...)>(function)(arguments...) : kNoSuchFunction;
}

Compiler::Compiler(const kl_host& host) {
  const std::string setting = host.nvrtc;
  std::string refusals;
  const fs::path core = path_from(system::file_holding(reinterpret_cast<void*>(host.log)));
  for (const fs::path& path : nvrtc_candidates(path_from(setting), core)) {
    Compiler other;
    const std::string refusal = other.open(path, host);
    std::error_code ignored;
    const fs::path file = other.file_.empty() ? path : fs::canonical(other.file_, ignored);
    const std::string sentence = "; " + path_text(file) + " " + refusal;
    if (refusal.empty()) {
      if (other.version_ > version_) std::swap(*this, other);
    } else if (file.is_absolute() && refusals.find(sentence) == std::string::npos) {
      refusals += sentence;
    }
    // Only the chosen one stays loaded: another would be given to whoever asks for its name later, as PyTorch does.
    if (other.library_ != nullptr) system::close_library(other.library_);
  }
  if (library_ != nullptr) return;
  throw Failure{KL_NO_BACKEND, "it needs NVRTC, and found none that serves " +
                                   (setting.empty() ? "in a CUDA toolkit or a Python package" : "at " + setting) +
                                   refusals + "; run pip install nvidia-cuda-nvrtc-cu12, or name one in KERNLET_NVRTC"};
}

std::string Compiler::open(const fs::path& path, const kl_host& host) {
  library_ = system::open_library(path_text(path));
  if (library_ == nullptr) return "does not load";
  file_ = path_from(system::file_of(library_));
  int major = 0;
  int minor = 0;
  int count = 0;
  if (call("nvrtcVersion", &major, &minor) != 0 || call("nvrtcGetNumSupportedArchs", &count) != 0)
    return "is not NVRTC";
  version_ = 1000 * major + 10 * minor;
  const std::string version = version_text(version_);
  if (version_ < kOldestVersion)
    return "is version " + version + ", and " + version_text(kOldestVersion) + " or later is needed";
  if (major > host.driver_version / 1000) return "is version " + version + ", which is too new for the driver";

  std::vector<int> known(count);
  call("nvrtcGetSupportedArchs", known.data());
  std::erase_if(known, [&](int gpu) { return gpu > host.compute_capability; });
  if (known.empty()) return "is version " + version + ", which is too new for the GPU";
  const int nearest = std::ranges::max(known);
  // A driver loads the cubins of any later minor version, but not its PTX.
  if (nearest != host.compute_capability && version_ > host.driver_version)
    return "is version " + version + ", whose PTX is too new for the driver";
  target_ = (nearest == host.compute_capability ? "sm_" : "compute_") + std::to_string(nearest) +
            (host.compute_capability == kHopper ? "a" : "");

  // The size tells the updates of one version apart.
  std::error_code ignored;
  identity_ = target_ + "-nvrtc" + version + "-" + std::to_string(fs::file_size(file_, ignored));
  return "";
}

std::string Compiler::compile(const std::string& source, std::span<const EmbeddedFile> headers) const {
  for (const fs::path& builtins : builtins_beside(file_)) system::open_library(path_text(builtins));
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const EmbeddedFile& header : headers) {
    names.push_back(header.name);
    texts.push_back(header.bytes);
  }
  void* program = nullptr;
  int result = call("nvrtcCreateProgram", &program, source.c_str(), "kernlet.cu", static_cast<int>(names.size()),
                    texts.data(), names.data());
  if (result != 0) throw Failure{KL_INTERNAL, path_text(file_) + " failed with error " + std::to_string(result)};
  const auto destroy = [this](void* made) { call("nvrtcDestroyProgram", &made); };
  const std::unique_ptr<void, decltype(destroy)> owner(program, destroy);

  // The search for headers on the disk is off, so that the working folder cannot supply any.
  const std::string target = "-arch=" + target_;
  std::vector<const char*> options = {"-std=c++20", "-default-device", "-no-source-include", target.c_str()};
  if (version_ >= kFirstWithOwnCache) options.push_back("--no-cache");
  result = call("nvrtcCompileProgram", program, static_cast<int>(options.size()), options.data());

  const std::string getter = result != 0                  ? "nvrtcGetProgramLog"
                             : target_.starts_with("sm_") ? "nvrtcGetCUBIN"
                                                          : "nvrtcGetPTX";
  size_t size = 0;
  call((getter + "Size").c_str(), program, &size);
  std::string output(size, '\0');
  if (size > 0 && call(getter.c_str(), program, output.data()) == 0 && result == 0) return output;
  throw Failure{KL_INTERNAL, path_text(file_) + " failed to compile the kernels with error " + std::to_string(result) +
                                 ": " + output.substr(0, output.find('\0'))};
}

}  // namespace kernlet::plugin::jit
