// Runs the cases that an add-on's host library makes.
#pragma once

#include "core/check/selftest/suite.hpp"

namespace kernlet::check {

// Those that the session's backend has for the add-on, of one operation or of all. Opens the add-on.
std::vector<std::string> addon_kernels(const Session& session, const std::string& addon,
                                       std::string_view operation = "");

void addon_cases(Suite& suite, const Session& session, const std::string& addon);

}  // namespace kernlet::check
