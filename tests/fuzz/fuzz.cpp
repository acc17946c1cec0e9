// The libFuzzer target. KERNLET_FUZZ_PARSER names the parser, as does its folder of seeds. A file may be refused, and
// nothing worse may happen.
#include <kernlet/msm.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>

#include "core/base/system.hpp"
#include "core/check/fields.hpp"
#include "core/client/quantized.hpp"
#include "core/files/checkpoint.hpp"
#include "core/files/cuszp.hpp"
#include "core/files/folder.hpp"
#include "core/files/gguf.hpp"
#include "core/files/imatrix.hpp"
#include "core/files/model_archive.hpp"
#include "core/files/model_config.hpp"
#include "core/files/npy.hpp"
#include "core/files/safetensors.hpp"
#include "core/files/sparse_file.hpp"
#include "core/files/stream_segments.hpp"

namespace kernlet::files {
namespace {

kl_context* cpu() {
  static const kl::Context kContext = create_context({.device = "cpu"});
  return kContext.get();
}

// Takes every tensor that can be taken. The core must accept what the reader hands out.
void use_every_tensor(const Checkpoint& checkpoint) {
  std::ignore = checkpoint.metadata_json(UINT64_MAX);
  for (const auto& [name, entry] : checkpoint.entries) {
    if (!entry.problem.empty()) continue;
    if (entry.is_quantized()) {
      dequantize_on_host(cpu(), checkpoint.load(entry).view, KL_F32);
      continue;
    }
    const PlainTensor tensor(name, checkpoint.stored(entry));
    const auto* bytes = static_cast<const std::byte*>(tensor.view().data);
    const std::span whole(bytes, element_count(tensor.view()) * element_bytes(tensor.view().dtype));
    if (!std::ranges::equal(whole, checkpoint.stored(entry).bytes)) std::abort();
  }
}

// The core must accept it, and find nothing left to sum.
void use_matrix(const SparseFile& matrix) {
  if (matrix.rows > 10'000) return;
  const HostSparse csr = matrix.csr();
  const kl_sparse a = csr.view();
  const kl_sparse_source source = source_of(&a);
  auto again = sized<kl_sparse>();
  if (kl_sparse_init(&source, &again) != KL_OK || again.indices.shape[0] != std::ssize(matrix.cells)) std::abort();
}

void try_config(const MappedFile& file) {
  std::ignore = read_config(file);
  const std::string quantized = with_bitsandbytes(file, {}, KL_F16, {"head"});
  const std::string plain = without_quantization({"output", quantized}, KL_F32);
  if (read_config({"output", plain}).quantization.present) std::abort();
}

void try_gguf(const MappedFile& file) {
  if (is_gguf(file)) use_every_tensor({read_gguf(file), {}});
}

void try_imatrix(const MappedFile& file) { read_imatrix(file); }

void try_matrix_market(const MappedFile& file) { use_matrix(read_matrix_market(file)); }

void try_npy(const MappedFile& file) {
  if (is_npy(file)) use_every_tensor({read_npy(file), {}});
}

// The readers that take a stream from start to end: our own in segments, and cuSZp's.
void try_piped_streams(const MappedFile& file) {
  Bytes bytes(file.bytes().begin(), file.bytes().end());
  const bool is_ours = file.text().starts_with("\x89KLZ");
  if (is_ours) check::reseal(bytes);
  const Descriptor memory(memfd_create("input", 0));
  if (write(memory.number(), bytes.data(), bytes.size()) != std::ssize(bytes)) std::abort();
  Source source(formatted("/proc/self/fd/{}", memory.number()));
  if (is_model_archive(source)) {
    read_model_archive(cpu(), source, {}, false, [](int64_t) {});
  } else if (is_ours) {
    SegmentReader reader(source);
    const int64_t count = element_count(reader.info().view);
    reader.read(count / 2, count, compressed::kChunkLength,
                [](int64_t, std::span<const std::byte> segment) { describe_compressed(segment); });
  } else if (const Bytes facts = source.read_up_to(1); !facts.empty()) {
    const auto choice = std::to_integer<int>(facts[0]);
    read_cuszp(source, {static_cast<CuszpMode>(choice % 3), choice < 128 ? KL_F32 : KL_F64, 32845, 0.01}, [](auto) {});
  }
}

// An input may also be a header, a NUL and the data. Its length is then filled in, so that the header can grow.
void try_safetensors(const MappedFile& input) {
  std::vector<char> framed(input.text().begin(), input.text().end());
  if (const auto end = std::ranges::find(framed, 0); end != framed.end() && framed[0] == '{') {
    const uint64_t length = end - framed.begin();
    framed.erase(end);
    const auto* bytes = reinterpret_cast<const char*>(&length);
    framed.insert(framed.begin(), bytes, bytes + sizeof(length));
  }
  const MappedFile file("input", {framed.data(), framed.size()});
  if (!is_safetensors(file)) return;
  const TensorFile tensors = read_safetensors(file);
  for (const std::string method : {"gptq", "awq", "auto-round", "compressed-tensors"}) {
    ModelConfig config;
    config.quantization.present = true;
    config.quantization.method = method;
    config.quantization.packing = method == "awq" ? "awq" : "gptq";
    if (config.quantization.is_compressed_tensors()) {
      config.quantization.blocks = {{4, 32}, {8, 64}};
      config.quantization.sub_blocks = {{1, 32}};
    }
    use_every_tensor({tensors, config});
  }
}

void try_shard_index(const MappedFile& file) {
  for (const auto& [name, shard] : read_index(file)) {
    if (shard.starts_with("/") || shard.starts_with("../") || shard == "..") std::abort();
  }
}

void try_smtx(const MappedFile& file) { use_matrix(read_smtx(file)); }

// A range must be a part of the whole.
void try_stream(const MappedFile& file) {
  Bytes stream(file.bytes().begin(), file.bytes().end());
  check::reseal(stream);  // Otherwise hardly any change would get past the checksums.
  const HostArray whole = decompress_on_host(cpu(), stream);
  const int64_t first = whole.count() / 3;
  const HostArray part(whole.dtype, {whole.count() / 2});
  kl::check(decompress_into(cpu(), byte_tensor(stream), part.tensor(), first));
  if (!std::equal(part.bytes.begin(), part.bytes.end(), whole.bytes.begin() + first * element_bytes(whole.dtype)))
    std::abort();
}

// Two bytes choose the group and the encoding. A point that is accepted must be written as the same bytes, but for the
// sign that arkworks also puts on one that is not compressed.
void try_points(const MappedFile& file) {
  if (file.bytes().size() < 2) return;
  const auto choice = std::to_integer<int>(file.bytes()[0]);
  auto options = sized<kl_msm_options>();
  options.curve = KL_MSM_BN254 + choice % 4 % 3;
  options.flags = choice >> 2 & (KL_MSM_G2 | KL_MSM_TRUSTED);
  options.points = options.output = std::to_integer<int>(file.bytes()[1]) % (KL_MSM_EIP + 1);
  Bytes point(file.bytes().begin() + 2, file.bytes().end());
  Bytes again(point.size());
  const auto row_of = [](Bytes& bytes) { return host_tensor(bytes.data(), KL_U8, {1, std::ssize(bytes)}); };
  const kl_tensor operands[] = {row_of(point), row_of(again)};
  const kl_status status = kl_run(cpu(), KL_MSM_CONVERT, KL_MSM_CONVERT_OPERANDS, operands, &options, nullptr);
  if (status == KL_INVALID) return;
  kl::check(status);
  if (options.points == KL_MSM_ARKWORKS && std::ssize(point) > kl_msm_coordinate_bytes(&options))
    point.back() |= std::byte{0x80}, again.back() |= std::byte{0x80};
  if (point != again && options.points != KL_MSM_FLAGGED) std::abort();
}

using Parser = void (*)(const MappedFile&);

Parser chosen_parser() {
  constexpr std::pair<std::string_view, Parser> kParsers[] = {{"config", try_config},
                                                              {"gguf", try_gguf},
                                                              {"imatrix", try_imatrix},
                                                              {"matrix_market", try_matrix_market},
                                                              {"npy", try_npy},
                                                              {"piped_streams", try_piped_streams},
                                                              {"points", try_points},
                                                              {"safetensors", try_safetensors},
                                                              {"shard_index", try_shard_index},
                                                              {"smtx", try_smtx},
                                                              {"stream", try_stream}};
  const std::string wanted = system::environment("KERNLET_FUZZ_PARSER");
  for (const auto& [name, parser] : kParsers) {
    if (name == wanted) return parser;
  }
  std::fprintf(stderr, "KERNLET_FUZZ_PARSER is \"%s\"; expected a folder of tests/fuzz/seeds\n", wanted.c_str());
  std::_Exit(2);
}

}  // namespace
}  // namespace kernlet::files

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto kParser = kernlet::files::chosen_parser();
  try {
    kParser({"input", {reinterpret_cast<const char*>(data), size}});
  } catch (const kl::Error& error) {
    if (error.status() != KL_BAD_DATA && error.status() != KL_UNSUPPORTED) throw;
  }
  return 0;
}
