/* The record of the example add-on's host library, as the tests build it inside the tree. */
#include <kernlet/plugin.h>

#define TEXT_OF(value) #value
#define TEXT(value) TEXT_OF(value)

__attribute__((section(KL_PLUGIN_RECORD_SECTION), used, retain)) static const char kRecord[] =
    "provides=example\nname=example\nversion=1.0.0\nbuild=test\nabi=" TEXT(KL_PLUGIN_ABI) "\n";
