// Streams that are cut, altered, forged or of a later version. Each is refused for its cause, within its operands.
#include <cmath>

#include "core/check/fields.hpp"
#include "core/check/sparse_data.hpp"
#include "core/client/stream_bytes.hpp"
#include "plugins/families/compress/check/cases.hpp"

namespace kernlet::check {
namespace {

struct Outcome {
  std::string failure;  // Empty if there is none.
  Bytes values;
};

Outcome decode(const Session& session, Place place, std::span<const std::byte> stream, int32_t dtype, int64_t count,
               std::optional<int64_t> start = {}) {
  place.exact = true;
  const GuardedBytes packed(session, place, std::ssize(stream), 4);
  packed.write(stream);
  const GuardedArray y(session, {.on_host = place.on_host}, HostArray(dtype, {count}));
  const kl_call call = session.call();
  kl_status status = decompress_into(session.context(), packed.locate(byte_tensor(stream)), *y.tensor(), start, &call);
  if (status == KL_OK) status = kl_synchronize(session.context(), call.stream);
  if (status != KL_OK && status != KL_BAD_DATA && status != KL_UNSUPPORTED && status != KL_INVALID) kl::check(status);
  Outcome outcome{status == KL_OK ? "" : kl_last_error(), {}};
  outcome.values = y.read().bytes;
  return outcome;
}

class Trial {
 public:
  Trial(Suite& suite, const Session& session, int32_t dtype)
      : suite_(suite),
        session_(session),
        random_(dtype),
        values_(mixed_field(random_, dtype, 2 * compressed::kChunkLength + 1500)),
        stream_(compress_on_host(suite.reference(), values_.tensor(), compress_options(0.01))) {}

  void named_causes() const {
    for (const size_t length : {size_t{0}, size_t{3}, size_t{52}, size_t{60}, stream_.size() - 1}) {
      expect_refused(std::span(stream_).first(length), "cut short");
    }
    expect_refused(flipped(0), "not a");
    expect_refused(flipped(8 * offsetof(compressed::Header, version) + 1), "later version");
    expect_refused(flipped(8 * offsetof(compressed::Header, step) + 5), "damaged");
    expect_refused(flipped(8 * stream_.size() - 40), "damaged where it holds element 16384");
    const int32_t other_type = values_.dtype == KL_F32 ? KL_F16 : KL_F32;
    for (const Outcome& outcome : {decode(session_, place(), stream_, other_type, values_.count()),
                                   decode(session_, place(), stream_, values_.dtype, values_.count() - 1),
                                   decode(session_, place(), stream_, values_.dtype, 0),
                                   decode(session_, place(), stream_, values_.dtype, 2, values_.count() - 1)}) {
      expect(!outcome.failure.empty(), "an output of another type or length is accepted");
    }
    // Values that a fault has spoiled are NaN. A host refuses a bad header before it writes any.
    expect_poisoned_from(whole(flipped(8 * stream_.size() - 40)), 2 * compressed::kChunkLength);
    if (session_.is_gpu() && !place().on_host) expect_poisoned_from(whole(flipped(0)), 0);
    // A range needs only its own chunks.
    const Outcome early = decode(session_, place(), flipped(8 * stream_.size() - 40), values_.dtype, 100, 8150);
    expect(early.failure.empty(), "a range before the damage fails: {}", early.failure);
  }

  void flipped_bits(int rounds) {
    for (int round = 0; round < rounds; ++round) {
      const int64_t bit = random_.below(8 * (round % 2 == 0 ? 120 : std::ssize(stream_)));
      expect(!whole(flipped(bit)).failure.empty(), "a change of bit {} goes unnoticed", bit);
    }
  }

  // With right checksums, the backend must agree with the reference on which are malformed.
  void forgeries(int rounds) {
    const Session reference(cpu_context());
    const int64_t chunks_start = compressed::read_at<compressed::Header>(stream_, 0).chunks_start();
    for (int round = 0; round < rounds; ++round) {
      // Most of a stream's structure is in the first bytes of a chunk and of its bodies.
      int64_t start = chunks_start;
      const auto head = compressed::read_at<compressed::ChunkHead>(stream_, start);
      for (int64_t tile = random_.below(compressed::kChunkTiles + 1); tile >= 0; --tile) {
        start += tile == 0 ? 0 : tile == 1 ? int64_t{sizeof(head)} : 4 * (head.descriptors[tile - 2] & int64_t{0xFFF});
      }
      const int64_t bit = 8 * start + random_.below(160);
      Bytes forged = flipped(bit);
      reseal(forged);
      const Outcome got = whole(forged);
      const Outcome wanted = decode(reference, {}, forged, values_.dtype, values_.count());
      expect(got.failure.empty() == wanted.failure.empty(), "with bit {} forged the outcome is \"{}\"; expected \"{}\"",
             bit, got.failure, wanted.failure);
    }
  }

 private:
  [[nodiscard]] Place place() const { return suite_.place({}); }
  [[nodiscard]] Outcome whole(std::span<const std::byte> stream) const {
    return decode(session_, place(), stream, values_.dtype, values_.count());
  }

  [[nodiscard]] Bytes flipped(size_t bit) const {
    Bytes changed = stream_;
    changed[bit / 8] ^= std::byte{1} << bit % 8;
    return changed;
  }

  void expect_poisoned_from(const Outcome& outcome, int64_t first) const {
    HostArray got(values_.dtype, {values_.count()});
    got.bytes = outcome.values;
    const Numbers values = numbers_of(got);
    const Numbers original = numbers_of(values_);
    for (int64_t i = 0; i < got.count(); ++i)
      expect(std::isnan(values[i]) == (i >= first || std::isnan(original[i])), "value {} is {}", i, values[i]);
  }

  void expect_refused(std::span<const std::byte> stream, std::string_view cause) const {
    const std::string failure = whole(stream).failure;
    expect(failure.find(cause) != std::string::npos, "the message is \"{}\"; expected \"{}\"", failure, cause);
  }

  Suite& suite_;
  const Session& session_;
  Random random_;
  HostArray values_;
  Bytes stream_;
};

// Streams of the high level with one bit changed. If the checksums are made right again, the backend must agree with
// the reference on which are malformed.
void damage_to_high_level(Suite& suite, const Session& session, const HostArray& values, double bound, int rounds) {
  const Bytes stream = compress_on_host(suite.reference(), values.tensor(), compress_options(bound, KL_COMPRESS_HIGH));
  const auto header = compressed::read_at<compressed::Header>(stream, 0);
  expect(header.version == 2, "the stream has version {}", header.version);
  const Session reference(cpu_context());
  Random random(values.dtype);
  for (int round = 0; round < rounds; ++round) {
    Bytes changed = stream;
    const int64_t byte =
        round % 2 == 0 ? random.below(std::ssize(stream)) : header.chunks_start() + 4 + random.below(44);
    changed[byte] ^= std::byte{1} << random.below(8);
    expect(!decode(session, suite.place({}), changed, values.dtype, values.count()).failure.empty(),
           "a change of byte {} goes unnoticed", byte);
    reseal(changed);
    const Outcome got = decode(session, suite.place({}), changed, values.dtype, values.count());
    const Outcome wanted = decode(reference, {}, changed, values.dtype, values.count());
    expect(got.failure.empty() == wanted.failure.empty(), "with byte {} forged the outcome is \"{}\"; expected \"{}\"",
           byte, got.failure, wanted.failure);
  }
}

}  // namespace

void damage_cases(Suite& suite, const Session& session) {
  const int rounds = suite.pass().small_only ? 10 : 60;
  for (const int32_t dtype : kCompressibleTypes) {
    Trial trial(suite, session, dtype);
    const std::string streams = formatted("streams of {} ", dtype_name(dtype));
    suite.run(streams + "that are refused by name", [&] { trial.named_causes(); });
    suite.run(streams + "with a flipped bit", [&] { trial.flipped_bits(rounds); });
    suite.run(streams + "that are forged", [&] { trial.forgeries(rounds); });
    Random random(dtype);
    suite.run(streams + "in bricks that are damaged", [&] {
      damage_to_high_level(suite, session, solid_field(random, dtype, {8, 20, 50}, true), 0.02, rounds);
    });
  }
  for (const int32_t dtype : {KL_F16, KL_BF16, KL_F8_E4M3, KL_F8_E5M2}) {
    Random random(dtype);
    suite.run(formatted("weights of {} that are damaged", dtype_name(dtype)),
              [&] { damage_to_high_level(suite, session, weights(random, dtype, 9000), 0, rounds); });
  }
}

}  // namespace kernlet::check
