// Remembers the replies of the Responses route, so that a request can continue one. Each API key
// sees only its own. Any thread may use the store.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace hadal {

inline constexpr size_t kResponseStoreBytes = size_t{256} << 20;

struct StoredResponse {
  std::string id;
  std::string previous_id;  // Or empty.
  // These three are JSON: the request's own items, the reply's items, and the reply.
  std::string input;
  std::string output;
  std::string response;
};

class ResponseStore {
 public:
  using Entry = std::shared_ptr<const StoredResponse>;

  explicit ResponseStore(size_t capacity_bytes = kResponseStoreBytes)
      : capacity_bytes_(capacity_bytes) {}

  // Room is taken from whoever holds the most, so that a busy key cannot push out a quiet one.
  void Put(const std::string& owner, StoredResponse response);

  // Null if it is not there.
  Entry Find(const std::string& owner, const std::string& id);
  // The response and all that it continues, oldest first. Empty if one of them is missing.
  std::vector<Entry> FindChain(const std::string& owner, const std::string& id);
  // False if it was not there.
  bool Erase(const std::string& owner, const std::string& id);

 private:
  struct Shelf {
    std::list<Entry> entries;  // The next to be dropped comes first.
    std::map<std::string, std::list<Entry>::iterator> by_id;
    size_t bytes = 0;

    std::vector<Entry> UseChain(const std::string& id);
  };

  void Drop(Shelf& shelf, std::list<Entry>::iterator entry);

  size_t capacity_bytes_;
  std::mutex mutex_;
  std::map<std::string, Shelf> shelves_;
  size_t bytes_ = 0;
};

}  // namespace hadal
