#include "core/cli/process.hpp"

#ifdef _WIN32
#include <process.h>

#include "core/base/paths.hpp"

void kernlet::cli::run_program(std::vector<std::string> arguments) {
  std::vector<std::wstring> quoted;
  std::vector<const wchar_t*> pointers;
  for (const std::string& each : arguments) quoted.push_back(L'"' + path_from(each).wstring() + L'"');
  for (const std::wstring& each : quoted) pointers.push_back(each.c_str());
  pointers.push_back(nullptr);
  _wspawnvp(_P_WAIT, path_from(arguments[0]).c_str(), pointers.data());
}

#else
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>

void kernlet::cli::run_program(std::vector<std::string> arguments) {
  std::vector<char*> pointers(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) pointers[i] = arguments[i].data();
  pid_t child = 0;
  if (posix_spawnp(&child, pointers[0], nullptr, nullptr, pointers.data(), environ) != 0) return;
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
}

#endif
