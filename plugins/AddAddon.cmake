include(${CMAKE_CURRENT_LIST_DIR}/AddPlugin.cmake)

# kernlet_add_addon(NAME VERSION version HOST_SOURCES files... [FAMILY folder] [PLUGINS names...] [TWINS names...])
#
# Builds an add-on's host library, kernlet-NAME, and from the family in `folder` a plugin kernlet-NAME-smXX for each
# architecture. They land in lib/kernlet of the project's build folder, and are installed beside the base plugins as
# the components NAME and NAME-smXX. The target kernlet-NAME-host holds HOST_SOURCES, and takes their options and
# libraries.
#
# PLUGINS is written as KERNLET_PLUGINS is, which is its default. TWINS defaults to what KERNLET_TWINS asks for. Without
# nvcc only the host library is built.
function(kernlet_add_addon name)
  cmake_parse_arguments(PARSE_ARGV 1 addon "" "VERSION;FAMILY" "HOST_SOURCES;PLUGINS;TWINS")
  if(NOT name MATCHES "^[a-z][a-z0-9_]*$" OR name MATCHES "^(base|core|sdk|jit|cpu|sm[0-9]+)$")
    message(FATAL_ERROR "kernlet_add_addon: the name is ${name}; expected lower-case letters, digits and underscores, "
                        "and no name of kernlet's own parts")
  elseif(DEFINED addon_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "kernlet_add_addon: unknown arguments ${addon_UNPARSED_ARGUMENTS}")
  elseif(NOT addon_VERSION MATCHES "^[0-9]+\\.[0-9]+(\\.[0-9]+)?$")
    message(FATAL_ERROR "kernlet_add_addon: VERSION is '${addon_VERSION}'; expected MAJOR.MINOR or MAJOR.MINOR.PATCH")
  elseif(NOT addon_HOST_SOURCES)
    message(FATAL_ERROR "kernlet_add_addon: HOST_SOURCES is empty; expected the sources that define kl_addon_entry")
  endif()

  add_library(kernlet-${name}-host OBJECT ${addon_HOST_SOURCES})
  kernlet_use_sdk(kernlet-${name}-host)
  kernlet_link_module(${name} TEMPLATE addon.cpp FOLDER ${KERNLET_PLUGIN_FOLDER} PARTS kernlet-${name}-host)
  install(TARGETS kernlet-${name} LIBRARY DESTINATION ${KERNLET_CORE_DESTINATION}/kernlet COMPONENT ${name})
  if(NOT DEFINED addon_FAMILY)
    return()
  endif()

  get_filename_component(folder ${addon_FAMILY} ABSOLUTE)
  file(RELATIVE_PATH family ${PROJECT_SOURCE_DIR} ${folder})
  if(NOT family MATCHES "^[^.]")
    message(FATAL_ERROR "kernlet_add_addon: FAMILY is ${folder}; expected a folder below ${PROJECT_SOURCE_DIR}")
  endif()
  if(NOT DEFINED addon_PLUGINS)
    set(addon_PLUGINS "${KERNLET_PLUGINS}")
  endif()
  kernlet_choose_plugins("${addon_PLUGINS}" plugins obstacle)
  if(NOT DEFINED addon_TWINS)
    kernlet_usual_twins("${plugins}" twins)
  elseif(NOT obstacle)
    kernlet_choose_plugins("${addon_TWINS}" twins obstacle)
  endif()
  if(obstacle)
    message(NOTICE "kernlet: the GPU plugins of ${name} are left out: ${obstacle} Its host library is built.")
    return()
  endif()
  kernlet_add_plugins(${name} VERSION ${addon_VERSION} FAMILIES ${family} PLUGINS ${plugins} TWINS ${twins})
endfunction()
