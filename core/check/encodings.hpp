// The core's formats, and weights in any of them to check and to time.
#pragma once

#include "core/check/random.hpp"
#include "core/client/quantized.hpp"

namespace kernlet::check {

// An entry of kl_describe's "formats".
struct FormatInfo {
  std::string name;
  int64_t column_multiple;
  std::string encoder;  // "everywhere", "cpu" or empty.
};

const std::vector<FormatInfo>& every_format();
const FormatInfo& format_named(const std::string& name);
bool can_encode(const Encoding& encoding, bool on_gpu);

// Every format, in the forms that checkpoints have.
std::vector<Encoding> usual_encodings();
// Those, and blocks at the edges of what each format allows.
std::vector<Encoding> awkward_encodings();

// The values, encoded, and with a random column order if they are to have one. A format without an encoder gets random
// blocks that decode to ordinary numbers instead.
HostQuantized sample_weights(kl_context* cpu, const HostArray& values, const Encoding& encoding, Random& random);

// Every part is random bytes, but a column order is a permutation.
HostQuantized random_bytes(const Shape& shape, const Encoding& encoding, Random& random);

}  // namespace kernlet::check
