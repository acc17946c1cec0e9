// What the commands that multiply an npy file share.
#pragma once

#include <nlohmann/json.hpp>

#include "core/cli/commands.hpp"
#include "core/cli/output.hpp"
#include "core/files/tensor_file.hpp"

namespace kernlet::cli {

inline files::TensorFile read_one_tensor(const std::string& path) {
  files::TensorFile file = files::read_tensor_file(files::MappedFile(path));
  if (file.tensors.size() != 1) file.refuse("it has {} tensors; expected one, as an npy file has", file.tensors.size());
  return file;
}

inline void print_product(const Options& options, kl_context* context, const HostArray& product) {
  const Json description = Json::parse(describe(context, "context"));
  if (options.json) {
    print_json({{"output", options.output},
                {"shape", product.shape},
                {"dtype", dtype_name(product.dtype)},
                {"device", description["device"]},
                {"backend", description["backend"]}});
  } else {
    print_line(formatted("Wrote {}: {} {}, computed on {}.", options.output, dtype_name(product.dtype),
                         shape_text(product.shape), device_text(description)));
  }
}

}  // namespace kernlet::cli
