/* Error reporting for the functions of interface.h. */
#pragma once

#include <stdarg.h>
#include <stdio.h>

#pragma GCC visibility push(default)
#include "interface.h"
#pragma GCC visibility pop

__attribute__((format(printf, 3, 4))) static int report_error(lw_error *error, int status,
                                                              const char *format, ...) {
    va_list values;
    va_start(values, format);
    if (error) vsnprintf(error->message, sizeof error->message, format, values);
    va_end(values);
    return status;
}
