// What a route may know about a request beside its body.
#pragma once

#include <cstddef>
#include <limits>
#include <string>

namespace hadal {

struct Caller {
  // Stands for the API key that was sent, and differs between keys. It is no secret. Empty if the
  // server asks for no key.
  std::string key_name;
  std::string method;
  std::string item;  // For a route whose path ends in a slash, what follows that slash.
  // Of stored items, what the thread that reads the request has time for.
  size_t most_recalled_bytes = std::numeric_limits<size_t>::max();
};

// A route throws this to have the request read again, where those of this size are.
struct RecallsMore {
  size_t bytes = 0;
};

}  // namespace hadal
