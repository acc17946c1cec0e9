// Contexts on the fake driver's GPUs, with the real plugins.
#pragma once

#include "core/check/session.hpp"

namespace kernlet::test {

inline ContextChoice choice_of(int gpu) {
  return {.device = formatted("cuda:{}", gpu), .plugin_path = KERNLET_PLUGIN_FOLDER};
}

inline check::Session session_on(int gpu) { return check::Session(create_context(choice_of(gpu))); }

}  // namespace kernlet::test
