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

// False if the input is something else.
bool inspect_stream(const Options& options);

}  // namespace kernlet::cli
