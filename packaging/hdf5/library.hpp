// The HDF5 library that is calling. A process may hold several, such as h5py's and netCDF4's, and an id means something
// only to the one that made it. These declarations hold from HDF5 1.10 on.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

namespace kernlet::hdf5 {

using Id = int64_t;

constexpr int kFloatClass = 1;
constexpr int kLittleEndian = 0;
constexpr int kBigEndian = 1;
constexpr int kFillIsUsers = 2;
constexpr int kShuffleFilter = 2;
constexpr unsigned kDecodes = 0x100;

struct FilterClass {
  int version;
  int id;
  unsigned has_encoder;
  unsigned has_decoder;
  const char* name;
  int (*can_apply)(Id properties, Id type, Id space);
  int (*set_local)(Id properties, Id type, Id space);
  size_t (*filter)(unsigned flags, size_t count, const unsigned* values, size_t bytes, size_t* room, void** buffer);
};

class Library {
 public:
  // From an address in its code. If that is in the program itself, the program must export HDF5's functions.
  explicit Library(const void* caller) {
    Dl_info place{};
    if (dladdr(caller, &place) != 0) handle_ = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  }
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library() {
    if (handle_ != nullptr) dlclose(handle_);
  }

  [[nodiscard]] void* find(const char* name) const { return dlsym(handle_ != nullptr ? handle_ : RTLD_DEFAULT, name); }

  // The arguments must have the very types that the function takes.
  template <class Result = int, class... Arguments>
  Result call(const char* name, Arguments... arguments) const {  // NOLINT(modernize-use-nodiscard)
    return reinterpret_cast<Result (*)(Arguments...)>(find(name))(arguments...);
  }

  // One of the library's own ids.
  [[nodiscard]] Id id(const char* name) const {
    const auto* found = static_cast<const Id*>(find(name));
    return found != nullptr ? *found : -1;
  }

  // Adds a message to the stack of errors.
  void complain(const char* message) const {
    using Push = int (*)(Id, const char*, const char*, unsigned, Id, Id, Id, const char*, ...);
    if (void* push = find("H5Epush2"))
      reinterpret_cast<Push>(push)(0, "kernlet", "filter", 0, id("H5E_ERR_CLS_g"), id("H5E_PLINE_g"),
                                   id("H5E_CALLBACK_g"), "kernlet: %s", message);
  }

 private:
  void* handle_ = nullptr;
};

}  // namespace kernlet::hdf5
