// What a tensor does in a transformer, by the name that GGUF has for it.
#pragma once

#include <cstdint>
#include <string>

namespace kernlet::cli {

enum class Role : uint8_t { kEmbedding, kHead, kQuery, kKey, kValue, kAttentionOutput, kGate, kUp, kDown, kOther };

// GGUF's name for a layer of a model that transformers names as it does Llama. Any other name stays as it is.
std::string gguf_name_of(const std::string& name);

// A tensor that holds the values among other projections counts as theirs.
Role role_of(const std::string& name);

// The name up to its first number, such as "blk.7". A name without one is a layer of its own.
std::string layer_of(const std::string& name);
// That number, or -1.
int64_t layer_number_of(const std::string& name);

}  // namespace kernlet::cli
