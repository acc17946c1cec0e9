#include "plugins/jit/jit_code.hpp"

#include <future>
#include <map>
#include <mutex>
#include <set>
#include <vector>

namespace kernlet::plugin {
namespace {

constexpr unsigned kMostCompilers = 16;  // Each holds some hundreds of MB.

const Recipe& recipe_for(const Contents& contents, const kl_host& host) {
  const int gpu = host.compute_capability;
  const std::string_view name = gpu < 75    ? "cuda_cores"
                                : gpu == 75 ? "sm75"
                                : gpu < 89  ? "sm80"
                                : gpu == 90 ? "sm90"
                                : gpu == 89 ? "sm89"
                                            : "blackwell";
  return *std::ranges::find(contents.recipes, name, &Recipe::name);
}

// It covers the sources and the compiler's options.
std::string build_of(std::string_view record) {
  constexpr std::string_view kKey = "\nbuild=";
  record.remove_prefix(record.find(kKey) + kKey.size());
  return std::string(record.substr(0, record.find('\n')));
}

// A module's source ends with a line for each of its kernels.
std::string with_one_kernel(const std::string& module_source, const std::string& name) {
  const std::string opening = "KL_DEFINE_KERNEL(";
  const size_t line = module_source.find(opening + name + ",");
  return module_source.substr(0, module_source.find(opening)) +
         module_source.substr(line, module_source.find('\n', line) + 1 - line);
}

// What this process has read or compiled, by its place in the cache. It is never destroyed, since the driver may hold
// on to an image.
class Images {
 public:
  static Images& get() {
    static Images& images = *new Images;
    return images;
  }

  const void* find(const fs::path& place) {
    const std::lock_guard lock(mutex_);
    const auto found = images_.find(place);
    return found != images_.end() ? found->second.data() : nullptr;
  }
  const void* keep(const fs::path& place, std::string&& image) {
    const std::lock_guard lock(mutex_);
    return images_.try_emplace(place, std::move(image)).first->second.data();
  }

 private:
  std::mutex mutex_;
  std::map<fs::path, std::string> images_;
};

}  // namespace

JitCode::JitCode(const Contents& contents, const kl_host& host)
    : contents_(contents),
      host_(host),
      recipe_(recipe_for(contents, host)),
      compiler_(host),
      cache_(path_from(host.cache_path), build_of(contents.record) + "-" + compiler_.identity()) {}

const void* JitCode::find(const std::string& unit) {
  const fs::path place = cache_.folder() / compiler_.identity() / unit;
  if (const void* image = Images::get().find(place)) return image;
  std::optional<std::string> stored = cache_.read(unit);
  return stored ? Images::get().keep(place, std::move(*stored)) : nullptr;
}

const void* JitCode::compile(const std::string& module, const std::string& unit) {
  host_.log(host_.self, KL_LOG_INFO, ("compiling " + unit).c_str());
  const std::string path = std::string(recipe_.name) + "/" + module + ".cu";
  const std::string source = std::ranges::find(contents_.files, path, &EmbeddedFile::name)->bytes;
  std::string image = compiler_.compile(unit == module ? source : with_one_kernel(source, unit), contents_.files);
  if (const std::string problem = cache_.write(unit, image); !problem.empty() && !has_warned_.exchange(true)) {
    const std::string text = "compiled kernels are not kept: " + problem + "; name a folder in KERNLET_CACHE_PATH";
    host_.log(host_.self, KL_LOG_WARN, text.c_str());
  }
  return Images::get().keep(cache_.folder() / compiler_.identity() / unit, std::move(image));
}

const void* JitCode::image_for(const KernelInfo& kernel) {
  for (const char* unit : {kernel.module, kernel.name}) {
    if (const void* image = find(unit)) return image;
  }
  return compile(kernel.module, kernel.name);
}

void JitCode::prepare(std::span<const KernelInfo* const> kernels) {
  std::set<std::string> modules;
  for (const KernelInfo* kernel : kernels) modules.insert(kernel->module);
  const std::vector<std::string> units(modules.begin(), modules.end());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < units.size(); i = next++) {
      if (find(units[i]) == nullptr) compile(units[i], units[i]);
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min(std::thread::hardware_concurrency(), kMostCompilers))
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace kernlet::plugin
