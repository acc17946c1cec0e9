// Runs another program.
#pragma once

#include <string>
#include <vector>

namespace kernlet::cli {

// Finds the program on the PATH, and waits for it to end, whether or not it starts. No argument may hold a double
// quote.
void run_program(std::vector<std::string> arguments);

}  // namespace kernlet::cli
