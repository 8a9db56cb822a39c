#include "model/gguf/engram_tables.h"

#include <algorithm>
#include <string>

#include "base/error.h"

namespace hadal {
namespace {

constexpr std::string_view kJoinedEngramTables = "per_layer_token_embd.weight";
constexpr std::string_view kEngramClassesKey = "deepseek41.engram.token_map";
constexpr std::string_view kEngramClassesTensor = "engram_token_map.weight";

// Of all the tables, one after the other.
struct HashConstants {
  std::vector<int64_t> multipliers, primes, offsets, offsets_in_table;
};

HashConstants ConstantsOf(const EngramConfig& engram) {
  HashConstants all;
  int64_t rows = 0;
  for (const EngramConfig::Table& table : engram.tables) {
    const int64_t first_row = rows;
    for (int age = 0; age < table.hash.order; ++age) {
      all.multipliers.push_back(static_cast<int64_t>(table.hash.multipliers[age]));
    }
    for (int column = 0; column < table.hash.columns(); ++column) {
      all.offsets.push_back(rows);
      all.offsets_in_table.push_back(rows - first_row);
      rows += all.primes.emplace_back(table.hash.primes[column]);
    }
  }
  return all;
}

}  // namespace

bool IsEngramTableOrConstant(std::string_view tensor_name) {
  return tensor_name == kJoinedEngramTables || tensor_name == kEngramClassesTensor ||
         tensor_name == "engram_multipliers.weight" || tensor_name == "engram_primes.weight" ||
         tensor_name == "engram_offsets.weight" || tensor_name.ends_with(".engram_embd.weight");
}

RowTableFiles LocateEngramTable(const GgufSet& set, const EngramConfig& engram, int layer) {
  const std::string own_name = fmt::format("blk.{}.engram_embd.weight", layer);
  const GgufTensor* own = set.Find(own_name);
  const GgufTensor* tensor = own != nullptr ? own : set.Find(kJoinedEngramTables);
  if (tensor == nullptr) {
    set.keys().Reject(fmt::format("{} or {}", kJoinedEngramTables, own_name),
                      "this tensor is missing");
  }
  int64_t first_row = 0;
  int64_t rows = 0;
  for (const EngramConfig::Table& table : engram.tables) {
    if (table.layer == layer) first_row = rows;
    if (table.layer == layer || own == nullptr) rows += table.rows;
  }

  RowTableFiles files = {
      .values = {tensor->file->path(), tensor->file->OffsetOf(tensor->bytes.data()).value() +
                                           first_row * tensor->row_bytes}};
  int64_t cols = engram.head_dim;
  if (tensor->type == kGgufI8) {  // ds4's, which counts the scales as columns.
    files.scale_place = ScalePlace::kAfterRow;
    cols += CeilDiv(engram.head_dim, kFp8SmallBlockSize);
  } else if (tensor->type == kGgufE4m3Blocks) {
    files.scale_place = ScalePlace::kBeforeBlock;
  } else if (tensor->type == kGgufE4m3) {
    tensor->Refuse("a table in E4M3 without scales is not supported");
  } else {
    files.format = tensor->AsMatrix().format;
  }
  if (tensor->rows() != rows || tensor->cols() != cols) {
    tensor->Reject(fmt::format("expected shape {}, found {}", FormatShape({rows, cols}),
                               FormatShape(tensor->shape)));
  }
  return files;
}

void CheckEngramHash(const GgufSet& set, const EngramConfig& engram, bool reads_tensors) {
  constexpr std::string_view kProblem = "differs from what DeepSeek's code derives from the config";
  const HashConstants expected = ConstantsOf(engram);
  const auto check_key = [&](std::string_view leaf, const std::vector<int64_t>& values) {
    const std::string key = fmt::format("deepseek41.{}", leaf);
    if (set.keys().Has(key) && set.keys().Integers(key) != values) set.keys().Refuse(key, kProblem);
  };
  check_key("ple.layer_multipliers", expected.multipliers);
  check_key("ple.head_vocab_sizes", expected.primes);
  check_key("ple.head_offsets", expected.offsets);
  check_key("engram.multipliers", expected.multipliers);
  check_key("engram.primes", expected.primes);
  if (!reads_tensors) return;
  // Offsets may start again in each table.
  const auto check_tensor = [&](std::string_view name, const std::vector<int64_t>& values,
                                const std::vector<int64_t>& or_else) {
    const GgufTensor* tensor = set.Find(name);
    if (tensor == nullptr) return;
    if (tensor->rows() * tensor->cols() != std::ssize(values) ||
        (tensor->ToIntegers() != values && tensor->ToIntegers() != or_else)) {
      tensor->Refuse(kProblem);
    }
  };
  check_tensor("engram_multipliers.weight", expected.multipliers, {});
  check_tensor("engram_primes.weight", expected.primes, {});
  check_tensor("engram_offsets.weight", expected.offsets_in_table, expected.offsets);
}

std::vector<int32_t> ReadEngramClasses(const GgufSet& set, const EngramConfig& engram,
                                       int vocab_size) {
  const GgufKeys& keys = set.keys();
  const GgufTensor* tensor = set.Find(kEngramClassesTensor);
  const std::string_view name = tensor != nullptr ? kEngramClassesTensor : kEngramClassesKey;
  const int64_t count = tensor != nullptr ? tensor->rows() * tensor->cols() : keys.Count(name);
  if (count != vocab_size) {
    keys.Reject(name, fmt::format("has {} items for {} tokens", count, vocab_size));
  }
  const std::vector<int64_t> classes =
      tensor != nullptr ? tensor->ToIntegers() : keys.Integers(name);
  const auto [least, most] = std::ranges::minmax(classes);
  if (least < 0 || most >= engram.compressed_vocab_size) {
    keys.Reject(name, fmt::format("expected classes from 0 to {}, found {}",
                                  engram.compressed_vocab_size - 1, least < 0 ? least : most));
  }
  constexpr std::string_view kPadClass = "deepseek41.engram.pad_id";
  if (const int64_t pad = classes[engram.pad_token_id]; keys.Integer(kPadClass, pad) != pad) {
    keys.Refuse(kPadClass, "is not the class of engram_pad_token_id");
  }
  return {classes.begin(), classes.end()};
}

}  // namespace hadal
