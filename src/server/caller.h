// What a route may know about a request beside its body.
#pragma once

#include <string>

namespace hadal {

struct Caller {
  // Stands for the API key that was sent, and differs between keys. It is no secret. Empty if the
  // server asks for no key.
  std::string key_name;
  std::string method;
  std::string item;  // For a route whose path ends in a slash, what follows that slash.
};

}  // namespace hadal
