// The plugins that are installed now, ranked for one GPU.
#pragma once

#include "core/runtime/providers.hpp"
#include "loader/choice.hpp"

namespace kernlet {

class Candidates {
 public:
  enum class Load : uint8_t { kLater, kNow };

  // Throws, with the remedy, if none fits.
  Candidates(const Gpu& gpu, const Settings& settings, const PluginRequest& request);

  // The best that opens, which joins `backends` if it is new. A record cannot foresee everything, such as a driver that
  // rejects the code.
  const Backend& open_best(Providers::Backends& backends, Load load);

 private:
  const Backend& open(PluginFile& file, Providers::Backends& backends, Load load) const;

  const Gpu& gpu_;
  const Settings& settings_;
  std::vector<PluginFile> files_;
  Choice choice_;
};

}  // namespace kernlet
