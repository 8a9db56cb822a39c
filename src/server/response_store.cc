#include "server/response_store.h"

#include <algorithm>
#include <utility>

namespace hadal {
namespace {

size_t BytesOf(const StoredResponse& stored) {
  constexpr size_t kBookkeepingBytes = 512;
  return kBookkeepingBytes + stored.input.size() + stored.output.size() + stored.response.size();
}

}  // namespace

void ResponseStore::Put(const std::string& owner, StoredResponse response) {
  const auto entry = std::make_shared<const StoredResponse>(std::move(response));
  const std::scoped_lock lock(mutex_);
  Shelf& shelf = shelves_[owner];
  shelf.by_id[entry->id] = shelf.entries.insert(shelf.entries.end(), entry);
  shelf.bytes += BytesOf(*entry);
  bytes_ += BytesOf(*entry);
  shelf.UseChain(entry->id);
  while (bytes_ > capacity_bytes_) {
    const auto bytes_held = [](const auto& pair) { return pair.second.bytes; };
    Shelf& fullest = std::ranges::max_element(shelves_, {}, bytes_held)->second;
    Drop(fullest, fullest.entries.begin());
  }
}

ResponseStore::Entry ResponseStore::Find(const std::string& owner, const std::string& id) {
  const std::scoped_lock lock(mutex_);
  Shelf& shelf = shelves_[owner];
  const auto found = shelf.by_id.find(id);
  if (found == shelf.by_id.end()) return nullptr;
  shelf.entries.splice(shelf.entries.end(), shelf.entries, found->second);
  return *found->second;
}

std::vector<ResponseStore::Entry> ResponseStore::FindChain(const std::string& owner,
                                                           const std::string& id) {
  const std::scoped_lock lock(mutex_);
  return shelves_[owner].UseChain(id);
}

bool ResponseStore::Erase(const std::string& owner, const std::string& id) {
  const std::scoped_lock lock(mutex_);
  Shelf& shelf = shelves_[owner];
  const auto found = shelf.by_id.find(id);
  if (found == shelf.by_id.end()) return false;
  Drop(shelf, found->second);
  return true;
}

// A response is of no use without those before it, so they are marked as used after it.
std::vector<ResponseStore::Entry> ResponseStore::Shelf::UseChain(const std::string& id) {
  std::vector<Entry> chain;
  for (const std::string* next = &id; !next->empty(); next = &chain.back()->previous_id) {
    const auto found = by_id.find(*next);
    if (found == by_id.end()) return {};
    entries.splice(entries.end(), entries, found->second);
    chain.push_back(*found->second);
  }
  std::ranges::reverse(chain);
  return chain;
}

void ResponseStore::Drop(Shelf& shelf, std::list<Entry>::iterator entry) {
  shelf.bytes -= BytesOf(**entry);
  bytes_ -= BytesOf(**entry);
  shelf.by_id.erase((*entry)->id);
  shelf.entries.erase(entry);
}

}  // namespace hadal
