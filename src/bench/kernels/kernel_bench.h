// `hadal bench kernels`: times single ops at DeepSeek's shapes and prints a table on standard
// output, beside what DeepGEMM and FlashMLA took on an H100.
#pragma once

#include <string>

#include "backend/create.h"

namespace hadal {

struct KernelBenchOptions {
  BackendOptions backend;
  std::string filter;  // Texts separated by commas. Only rows whose name contains one are timed.
  bool json = false;
};

// Throws Error.
void RunKernelBench(const KernelBenchOptions& options);

}  // namespace hadal
