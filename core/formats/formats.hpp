// The list of quantized formats.
#pragma once

#include "core/formats/nf4.hpp"

namespace kernlet {

template <class Visitor>
void for_each_format(const Visitor& visit) {
  visit(Nf4{});
}

// Calls `visit` with the format that has this number. False if there is none.
template <class Visitor>
bool with_format(int id, const Visitor& visit) {
  bool found = false;
  for_each_format([&]<class Format>(Format format) {
    if (Format::kId != id) return;
    found = true;
    visit(format);
  });
  return found;
}

}  // namespace kernlet
