// The files that a program has read, so that no output replaces one, and none is made from a file that has changed.
#pragma once

#include <string>

#include "core/base/system.hpp"

namespace kernlet::files {

// A file as it was when it was opened.
struct Input {
  std::string name;
  std::string absolute_path;  // Empty for standard input.
  system::FileStatus status;

  // Refuses a file that has been written to since. One that was replaced or removed is unchanged.
  void require_unchanged() const;
};

// Starts the record, for the rest of the process. Only the command does, and it opens files on one thread. Without a
// record the functions below find nothing.
void record_inputs();
void note_input(const Input& input);

// For a signal handler: a page of a mapped file could not be read, and zeros stand in for it.
void note_lost_page();
void require_inputs_unchanged();

// Lets the whole conversion of a file take its place, if `output` is the very name that `input` is.
void allow_in_place(const std::string& input, const std::string& output);
// Refuses an output that would replace an input, or a link that leads to one.
void require_no_input_at(const std::string& output);

// The permissions that an output may have if it is to be no more open than the input. The second is for all inputs.
unsigned permissions_from(const std::string& input);
unsigned permissions_from_inputs();

}  // namespace kernlet::files
