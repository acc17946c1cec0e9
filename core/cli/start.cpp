// Where the system starts the command.
#include <csignal>

#include "core/cli/commands.hpp"

#ifdef _WIN32
#include "core/base/windows.hpp"

extern "C" int wmain(int argc, wchar_t** wide_arguments) {
  std::vector<std::string> arguments(argc);
  std::vector<char*> pointers(argc + 1);
  for (int i = 0; i < argc; ++i) pointers[i] = (arguments[i] = kernlet::system::narrow(wide_arguments[i])).data();
  const UINT old_page = GetConsoleOutputCP();
  SetConsoleOutputCP(CP_UTF8);
  const int code = kernlet::cli::run_command(argc, pointers.data());
  SetConsoleOutputCP(old_page);
  return code;
}

#else

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit is then an error like a full disk.
  return kernlet::cli::run_command(argc, argv);
}

#endif
