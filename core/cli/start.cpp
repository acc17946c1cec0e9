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
#include <sys/mman.h>

#include "core/files/inputs.hpp"

namespace {

// A mapped input that is cut short raises SIGBUS where it is read. Zeros take the page's place, so that the command
// gets to its next check of the inputs, which names the file, and removes what it has written.
void replace_lost_page(int /*signal*/, siginfo_t* fault, void* /*context*/) {
  const auto page = static_cast<uintptr_t>(getpagesize());
  char* start = static_cast<char*>(fault->si_addr) - reinterpret_cast<uintptr_t>(fault->si_addr) % page;
  kernlet::files::note_lost_page();
  if (fault->si_code != BUS_ADRERR ||
      mmap(start, page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
    std::signal(SIGBUS, SIG_DFL);
    std::raise(SIGBUS);
  }
}

}  // namespace

int main(int argc, char** argv) {
  struct sigaction action = {};
  action.sa_sigaction = replace_lost_page;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit is then an error like a full disk.
  return kernlet::cli::run_command(argc, argv);
}

#endif
