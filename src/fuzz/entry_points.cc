// The functions that libFuzzer calls. Changing bytes seldom leaves JSON valid, so half of the
// mutations change one value of a JSON part instead.
#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "base/log.h"
#include "fuzz/input.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace hadal {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxMutatedDepth = 200;

constexpr std::string_view kEdgeValues = R"([
  null, true, false, "", [], {}, [[]], [{}], [null], [""], [0], 0, 1, -1, 2, 3, 32, 128, 0.5, 1e-50,
  1e39, -1e308, 65536, 1048576, 16777216, 2147483647, 2147483648, -2147483649, 4294967296,
  9223372036854775807, 18446744073709551615, -9223372036854775808])";

// The dictionary's entries that need no escapes: among them the keys and words that a parser knows.
std::vector<std::string>& Words() {
  static std::vector<std::string> words = {"type"};
  return words;
}

void ReadWords(const std::string& dictionary) {
  std::ifstream file(dictionary);
  for (std::string line; std::getline(file, line);) {
    if (line.size() > 2 && line.find('\\') == std::string::npos) {
      Words().push_back(line.substr(1, line.size() - 2));
    }
  }
}

class JsonMutator {
 public:
  explicit JsonMutator(unsigned seed) : random_(seed) {}

  // False if the part that it picked is not JSON.
  bool Mutate(std::string& input) {
    const size_t anchor = Below(input.size() + 1);
    const size_t end = std::min(input.find(kPartSeparator, anchor), input.size());
    const size_t begin = end == 0 ? 0 : input.rfind(kPartSeparator, end - 1) + 1;
    const std::string part = input.substr(begin, end - begin);
    // Copying and printing recurse, and the count of brackets bounds the depth.
    const auto is_opening = [](char c) { return c == '[' || c == '{'; };
    if (std::cmp_greater(std::ranges::count_if(part, is_opening), kMaxMutatedDepth)) return false;
    Json root = Json::parse(part, nullptr, /*allow_exceptions=*/false);
    if (!root.is_structured()) return false;
    Change(Pick(root), NewValue(root));
    input.replace(begin, part.size(), root.dump(-1, ' ', false, Json::error_handler_t::replace));
    return true;
  }

 private:
  size_t Below(size_t count) { return random_() % count; }
  const std::string& Word() { return Words()[Below(Words().size())]; }
  Json::iterator Child(Json& value) { return std::next(value.begin(), Below(value.size())); }

  Json& Pick(Json& value) {
    return value.is_structured() && !value.empty() && Below(4) != 0 ? Pick(*Child(value)) : value;
  }

  Json NewValue(Json& root) {
    static Json edge_values = Json::parse(kEdgeValues);
    switch (Below(5)) {
      case 0:
        return Pick(root);
      case 1:
        return Word();
      case 2:
        return Json::object({{Word(), NewValue(root)}});
      default:
        return *Child(edge_values);
    }
  }

  void Change(Json& target, Json value) {
    const size_t action = Below(4);
    if (action == 0 && target.is_structured() && !target.empty()) {
      target.erase(Child(target));
    } else if (action <= 1 && target.is_string()) {
      auto& text = target.get_ref<std::string&>();
      const size_t size = text.size();
      text.resize(size + 64);
      text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
    } else if (action <= 2 && target.is_object()) {
      target[Word()] = std::move(value);
    } else if (action <= 2 && target.is_array()) {
      target.push_back(std::move(value));
    } else {
      target = std::move(value);
    }
  }

  std::mt19937 random_;
};

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  constexpr std::string_view kFlag = "-dict=";
  SetLogLevel(LogLevel::kError);
  for (const std::string argument : std::span(*argv, *argc)) {
    if (argument.starts_with(kFlag)) ReadWords(argument.substr(kFlag.size()));
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::string input(data, data + size);
  if (seed % 2 == 0 || !JsonMutator(seed).Mutate(input) || input.size() > max_size) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
  std::ranges::copy(input, data);
  return input.size();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  AllowRefusal([&] { Fuzz(FuzzInput({reinterpret_cast<const char*>(data), size})); });
  return 0;
}

}  // namespace hadal
