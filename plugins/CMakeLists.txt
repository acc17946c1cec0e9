# The families of a base plugin. A plugin loads the first one's first kernel whenever it opens.
set(families quantize matmul sparse compress optimize)
list(TRANSFORM families PREPEND plugins/families/)

kernlet_choose_plugins("${KERNLET_PLUGINS}" plugins obstacle)
if(obstacle AND NOT KERNLET_PLUGINS MATCHES "^(auto|native)$")
  message(FATAL_ERROR "KERNLET_PLUGINS names the plugins ${KERNLET_PLUGINS}, but ${obstacle}")
elseif(obstacle)
  message(NOTICE "kernlet: the GPU plugins (sm75, sm80, sm89, sm90, jit) are left out: ${obstacle} "
                 "The core and the command are built, and run on the CPU.")
endif()
set(KERNLET_BUILT_PLUGINS ${plugins} PARENT_SCOPE)
kernlet_usual_twins("${plugins}" twins)
kernlet_add_plugins(base VERSION ${PROJECT_VERSION} FAMILIES ${families} PLUGINS ${plugins} TWINS ${twins})

set(KERNLET_PLUGINS "${plugins}")  # The add-ons are built for the same GPUs.
add_subdirectory(addons/llm)
add_subdirectory(addons/msm)
