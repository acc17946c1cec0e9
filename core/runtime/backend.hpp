// An open backend, CPU or plugin, with its statuses turned into exceptions. Use it inside a DeviceScope.
#pragma once

#include <kernlet/plugin.h>

#include <string>
#include <string_view>
#include <vector>

#include "core/cpu/backend.hpp"

namespace kernlet {

struct Gpu;
struct PluginFile;

class Backend {
 public:
  struct Kernel {
    std::string name;
    std::string operation;
  };

  explicit Backend(const cpu::Config& config);
  Backend(PluginFile& file, const Gpu& gpu, const Settings& settings);
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  ~Backend() { table_.close(state_); }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::string& build() const { return build_; }
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const std::vector<Kernel>& kernels() const { return kernels_; }

  [[nodiscard]] kl_plan plan(const char* operation, const kl_job& job) const;
  void run(const char* operation, const kl_job& job, const kl_plan& plan) const;
  void warm() const;

 private:
  void open();
  [[nodiscard]] const kl_operation& find(const char* operation) const;
  void check(kl_status status) const;

  kl_plugin table_;
  std::string name_;
  std::string build_;
  std::string path_;
  std::string cache_path_;
  std::string nvrtc_;
  cpu::Config cpu_config_;
  kl_host host_;
  void* state_ = nullptr;
  std::vector<Kernel> kernels_;
};

}  // namespace kernlet
