// What the tests share.
#pragma once

#if KERNLET_CATCH_VERSION == 2
#include <catch2/catch.hpp>
#else
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#endif

#include <functional>

#include "core/check/compare.hpp"
#include "core/check/random.hpp"

namespace kernlet::test {

// Ends a case that cannot run here. The case must have the tag [may_skip].
#define SKIP_CASE(reason) return kernlet::test::note_skip(reason)
void note_skip(const char* reason);

inline auto has(const std::string& text) {
#if KERNLET_CATCH_VERSION == 2
  return Catch::Matchers::Contains(text);
#else
  return Catch::Matchers::ContainsSubstring(text);
#endif
}

// "STATUS: message" for a failure, such as "invalid: kl_matmul: x is NULL", and "ok" otherwise.
std::string outcome(kl_status status);

// Removed with everything in it.
class Folder {
 public:
  Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::string operator/(const std::string& name) const { return path_ + "/" + name; }
  [[nodiscard]] std::vector<std::string> names() const;

 private:
  std::string path_;
};

std::string read_file(const std::string& path);
// Gives the path.
std::string write_file(const std::string& path, std::string_view contents);

// The stub plugin with this record. Lines of `more` come last, so they override.
std::string stub_plugin(const std::string& name, const std::string& gpus, const std::string& more = "");

// The same, as the example add-on's plugin for that base plugin.
std::string stub_addon_plugin(const std::string& base, const std::string& gpus, const std::string& more = "");

// A context on one of the fake driver's GPUs, with the stub plugin.
kl::Context stub_context(int gpu, const std::string& more = "", const std::string& memory_limit = "");

struct Finished {
  int code;
  std::string out;
  std::string err;
};

// Runs the kernlet command through the shell, after `prefix`, which may set variables.
Finished run_command(const std::string& arguments, const std::string& prefix = "");

// Whether `body` returns true in a forked child.
bool holds_in_child(const std::function<bool()>& body);

}  // namespace kernlet::test
