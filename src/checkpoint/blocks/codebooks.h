// Makes the codebooks that decoders look up, for each memory that holds them.
#pragma once

#include "checkpoint/block_formats.h"
#include "checkpoint/blocks/codebook_entries.h"

namespace hadal::blocks {

constexpr Codebooks SpreadCodebooks() {
  Codebooks books = {};
  const auto spread = [&books](Book book, const auto& entries) {
    const int fields = EntryValues(book);
    const int bits = 16 / fields;
    uint32_t* out = books.entries + BookStart(book);
    for (const uint32_t entry : entries) {
      for (int i = 0; i < fields; ++i) {
        *out |= (entry >> (bits * i) & ((1U << bits) - 1)) << (i % 4 * 8 + i / 4 * 4);
      }
      ++out;
    }
  };
  spread(Book::kIq1, kIq1Entries);
  spread(Book::kIq2Xxs, kIq2XxsEntries);
  spread(Book::kIq2Xs, kIq2XsEntries);
  spread(Book::kIq2S, kIq2SEntries);
  spread(Book::kIq3Xxs, kIq3XxsEntries);
  spread(Book::kIq3S, kIq3SEntries);
  return books;
}

}  // namespace hadal::blocks
