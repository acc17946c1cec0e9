// Weights in any of the core's formats, to check and to time.
#pragma once

#include "core/check/random.hpp"
#include "core/client/format_info.hpp"
#include "core/client/quantized.hpp"

namespace kernlet::check {

bool can_encode(const Encoding& encoding);
bool can_search(const Encoding& encoding);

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
