// A CUDA runtime program that passes kernlet its own memory and stream. Nothing waits until the last copy.
#include <cuda_runtime.h>
#include <kernlet/kernlet.h>

#include <cstdio>
#include <cstdlib>

constexpr int N = 256;
constexpr int K = 512;

void stop_if(bool failed, const char* message) {
  if (!failed) return;
  std::fprintf(stderr, "%s\n", message);
  std::exit(1);
}
void check(cudaError_t error) { stop_if(error != cudaSuccess, cudaGetErrorString(error)); }
void check(kl_status status) { stop_if(status != KL_OK, kl_last_error()); }

__global__ void fill(float* weights, float* input) {
  weights[blockIdx.x * K + threadIdx.x] = blockIdx.x;
  if (blockIdx.x == 0) input[threadIdx.x] = 1.0F / K;
}

kl_tensor new_matrix(int64_t rows, int64_t columns) {
  kl_tensor matrix{nullptr, KL_CUDA, 0, KL_F32, 2, 0, {rows, columns}, {}};
  check(cudaMalloc(&matrix.data, rows * columns * sizeof(float)));
  return matrix;
}

int main() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const kl_tensor dense = new_matrix(N, K);
  const kl_tensor x = new_matrix(1, K);
  const kl_tensor y = new_matrix(1, N);
  kl_quantized w{sizeof(w)};
  w.view = dense;
  check(kl_quantized_init(&w, "nf4"));
  for (kl_buffer& part : w.parts) {
    if (part.bytes > 0) check(cudaMalloc(&part.data, part.bytes));
  }

  // kernlet shares the runtime's context, which is the device's primary one.
  const kl_context_options options{sizeof(options), 0, "cuda:0"};
  kl_context* context = nullptr;
  check(kl_context_create(&options, &context));
  const kl_call call{sizeof(call), 0, stream};

  float answer = 0;
  fill<<<N, K, 0, stream>>>(static_cast<float*>(dense.data), static_cast<float*>(x.data));
  check(cudaGetLastError());
  check(kl_quantize(context, &dense, &w, nullptr, &call));
  check(kl_matmul(context, &x, &w, &y, nullptr, &call));
  check(cudaMemcpyAsync(&answer, static_cast<float*>(y.data) + 42, sizeof(answer), cudaMemcpyDeviceToHost, stream));
  check(kl_synchronize(context, stream));
  std::printf("y[42] = %g, on the program's stream\n", answer);
  return kl_context_destroy(context);
}
