#include "model/weights/module_pattern.h"

#include <fnmatch.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <memory>

#include "base/error.h"

namespace hadal {
namespace {

ModuleMatcher CompileRegex(const std::string& expression) {
  // Far more steps than a name needs; it stops an expression that backtracks without end.
  const std::string limited = "(*LIMIT_MATCH=10000)" + expression;
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(limited.data()), limited.size(), PCRE2_ANCHORED,
                    &error, &offset, nullptr),
      pcre2_code_free);
  if (code == nullptr) {
    Fail(ErrorCode::kInvalidArgument, "quantization_config: '{:.100}' is not a regular expression",
         expression);
  }
  const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr),
                                                pcre2_match_data_free);
  return [code, match, expression](const std::string& module) {
    const int result = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(module.data()),
                                   module.size(), 0, 0, match.get(), nullptr);
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
      Fail(ErrorCode::kInvalidArgument, "quantization_config: '{:.100}' takes too long to match",
           expression);
    }
    return result >= 0;
  };
}

}  // namespace

ModuleMatcher CompileModulePattern(const std::string& pattern) {
  if (pattern.starts_with("re:")) return CompileRegex(pattern.substr(3));
  if (pattern.find_first_of("*?[") != std::string::npos) {
    return [pattern](const std::string& module) {
      return fnmatch(pattern.c_str(), module.c_str(), 0) == 0;
    };
  }
  return [components = "." + pattern + "."](const std::string& module) {
    return ("." + module + ".").find(components) != std::string::npos;
  };
}

}  // namespace hadal
