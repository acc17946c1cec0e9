// A layer whose weights stay on the device, with the owners of kernlet.hpp.
#include <iostream>
#include <kernlet/kernlet.hpp>
#include <vector>

namespace {

kl_tensor matrix_of(std::vector<float>& values, int64_t rows) {
  return {values.data(), KL_CPU, 0, KL_F32, 2, 0, {rows, static_cast<int64_t>(values.size()) / rows}, {}};
}

float run_layer(const char* format) {
  constexpr size_t kOutputs = 256;
  constexpr size_t kInputs = 512;
  std::vector<float> weights(kOutputs * kInputs, 3);
  std::vector<float> input(kInputs, 1.0F / kInputs);
  std::vector<float> output(kOutputs);

  const kl::Context context;
  const kl::Stream stream = kl::make_stream(context);
  kl_call call{};
  call.size = sizeof(call);
  call.stream = stream.get();

  const kl_tensor dense = matrix_of(weights, kOutputs);
  kl_quantized choices{};
  choices.size = sizeof(choices);
  choices.view = context.on_device(dense);
  const kl::Quantized w(context, choices, format);
  kl::check(kl_quantize(context.get(), &dense, w.get(), nullptr, &call));

  const kl_tensor x = matrix_of(input, 1);
  const kl_tensor y = matrix_of(output, 1);
  kl::check(kl_matmul(context.get(), &x, w.get(), &y, nullptr, &call));
  return output[0];
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const float first = run_layer(argc > 1 ? argv[1] : "nf4");
    std::cout << "y[0] = " << first << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
