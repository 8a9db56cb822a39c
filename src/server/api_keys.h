// The keys that clients may send, each with a name that stands for it in logs and metrics. Any
// thread may use a const set.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hadal {

class ApiKeys {
 public:
  // With no key, none is asked for.
  ApiKeys() = default;
  ApiKeys(std::initializer_list<std::string_view> keys);

  // Without a name, the first key is "key1", and so on. A key that is already there is skipped.
  // Throws kInvalidArgument, in words that never hold the key.
  void Add(std::string_view key, std::string_view name = "");
  // One key on each line. A comment after a key, as in "KEY # alice", is its name.
  void AddFile(const std::filesystem::path& path);

  bool empty() const { return entries_.empty(); }
  std::vector<std::string> Names() const;

  // The name of the key in either header; an empty name if no key is asked for.
  std::optional<std::string> Identify(std::string_view authorization,
                                      std::string_view x_api_key) const;

 private:
  struct Entry {
    std::string key;
    std::string name;
  };

  std::vector<Entry> entries_;
};

}  // namespace hadal
