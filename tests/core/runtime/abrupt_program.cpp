// Usage: abrupt_program LIBRARY
// Loads the core, works on a GPU and on the CPU's threads, and unloads it with the contexts alive. Then it does that
// again, and once more from an exit handler.
#include <dlfcn.h>
#include <kernlet/kernlet.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

const char* library_path = nullptr;

void use_and_unload() {
  void* library = dlopen(library_path, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) std::_Exit(1);
#define FIND(name) reinterpret_cast<decltype(&(name))>(dlsym(library, #name))
  const auto check = [&](kl_status status) {
    if (status == KL_OK) return;
    std::fprintf(stderr, "%s\n", FIND(kl_last_error)());
    std::_Exit(1);
  };
  std::vector<float> values(1 << 21);
  std::vector<float> stored(values.size() / 4);
  const kl_tensor x{values.data(), KL_CPU, 0, KL_F32, 1, 0, {std::ssize(values)}, {}};
  kl_quantized q{sizeof(q), 0, 0, 0, 0, 0, x, {}};
  check(FIND(kl_quantized_init)(&q, "nf4"));
  q.parts[KL_PART_CODES].data = stored.data();
  q.parts[KL_PART_SCALES].data = &stored[stored.size() / 2];
  for (const char* device : {"cuda", "cpu"}) {
    kl_context_options options{};
    options.size = sizeof(options);
    options.device = device;
    options.threads = 4;
    kl_context* context = nullptr;
    check(FIND(kl_context_create)(&options, &context));
    check(FIND(kl_quantize)(context, &x, &q, nullptr, nullptr));
  }
  if (dlclose(library) != 0) std::_Exit(1);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  library_path = argv[1];
  std::atexit(use_and_unload);  // Registered first, so it runs after any destructor of the library's.
  use_and_unload();
  use_and_unload();
}
