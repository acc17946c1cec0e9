/* Statuses, error messages and the log. */
#ifndef KERNLET_STATUS_H
#define KERNLET_STATUS_H

#include <stdint.h>

#define KL_VERSION_MAJOR 0
#define KL_VERSION_MINOR 1
#define KL_VERSION_PATCH 0

#if defined(__GNUC__) && !defined(_WIN32)
#define KL_API __attribute__((visibility("default")))
#else
#define KL_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* An open set: treat every value but KL_OK as a failure. */
typedef int32_t kl_status;
enum {
  KL_OK = 0,
  KL_INVALID = 1,      /* An argument is wrong. Nothing was written. */
  KL_UNSUPPORTED = 2,  /* The request is well formed, but this library or backend cannot serve it. */
  KL_NO_BACKEND = 3,   /* No usable driver, GPU or plugin. */
  KL_NO_MEMORY = 4,    /* Host or device memory ran out. */
  KL_BAD_DATA = 5,     /* The contents of an input are faulty, such as a NaN weight. */
  KL_DEVICE_ERROR = 6, /* The GPU driver failed a request. */
  KL_INTERNAL = 7,     /* An unexpected failure in the library or the operating system. */
  KL_DEVICE_LOST = 8,  /* A fault has made the GPU unusable until the process restarts. */
  KL_CANCELLED = 9     /* The progress callback asked to stop. */
};

/* The message of this thread's latest failed call, in UTF-8. Never NULL. Valid until the thread's next failure. */
KL_API const char* kl_last_error(void);

/* Sets that message to "function: text" and returns `status`, for libraries that extend this API. */
KL_API kl_status kl_fail(kl_status status, const char* function, const char* text);

enum { KL_LOG_TRACE = 0, KL_LOG_DEBUG = 1, KL_LOG_INFO = 2, KL_LOG_WARN = 3, KL_LOG_ERROR = 4, KL_LOG_CRITICAL = 5 };

/* Called for one message at a time, from any thread. It must not call kernlet. */
typedef void (*kl_log_function)(void* user, int32_t level, const char* text);

/* Sends the process's log to `log`, or to stderr if that is NULL. `level` is "trace", "debug", "info", "warn",
 * "error", "critical" or "off"; NULL takes KERNLET_LOG, or else "warn". */
KL_API kl_status kl_set_log(const char* level, kl_log_function log, void* user);

#ifdef __cplusplus
}
#endif
#endif
