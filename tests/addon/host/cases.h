/* The example's conformance cases, for kernlet selftest. */
#ifndef EXAMPLE_CASES_H
#define EXAMPLE_CASES_H

#include <kernlet/plugin.h>

void example_cases(void (*run)(void* suite, const kl_case* one), void* suite);

#endif
