// What the commands on compressed streams share.
#pragma once

#include "core/cli/commands.hpp"
#include "core/cli/output.hpp"
#include "core/files/stream_segments.hpp"

namespace kernlet::cli {

// The values that pass through memory at once.
constexpr int64_t kSegmentLength = 512 * compressed::kChunkLength;

// The result of a command that has written data. If that went to standard output, this goes to standard error.
void print_result(const Options& options, const Json& result, const std::string& text);

std::string rate_text(int64_t bytes, double seconds);
Json rate_json(int64_t bytes, double seconds);

// Decodes a range or a whole box from its start on, in parts that cut few bricks. Returns the seconds that it took.
double decode_in_slabs(kl_context* context, std::span<const std::byte> stream, const compressed::Selection& wanted,
                       const std::function<void(std::span<const std::byte>)>& visit);

int compress_model(const Options& options);
int decompress_model(const Options& options, files::Source& source, bool only_inspects);

// False if the input is something else.
bool inspect_stream(const Options& options);

}  // namespace kernlet::cli
