#include "backend/reference/engram.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/dense_ops.h"
#include "backend/host/sequences.h"
#include "backend/reference/vectors.h"
#include "checkpoint/row_table.h"

namespace hadal::reference {
namespace {

// The class of kImageToken.
constexpr int32_t kImageClass = -1;

int32_t& KeptClass(const Batch& batch, const RingCache& recent, int row, int age) {
  return *reinterpret_cast<int32_t*>(
      RingEntry(recent, batch.slots[row], batch.positions[row] - age));
}

int32_t ClassBefore(const Batch& batch, const LookUpNgramsArgs& args, int row, int age) {
  if (age > batch.positions[row] || batch.slots[row] == kIdleSlot)
    return args.classes[args.pad_token];
  if (age > batch.offsets[row]) return KeptClass(batch, args.recent, row, age);
  const int32_t token = args.tokens[row - age];
  return token == kImageToken ? kImageClass : args.classes[token];
}

// Of the row's token and those before it, latest first.
std::array<int32_t, kMaxNgram> RecentClasses(const Batch& batch, const LookUpNgramsArgs& args,
                                             int row) {
  std::array<int32_t, kMaxNgram> classes;
  classes.fill(args.classes[args.pad_token]);
  for (int age = 0; age < args.hash.order; ++age) {
    const int32_t found = ClassBefore(batch, args, row, age);
    if (found == kImageClass) break;
    classes[age] = found;
  }
  return classes;
}

}  // namespace

void LookUpNgrams(const Batch& batch, const LookUpNgramsArgs& args) {
  constexpr int kTokensAtOnce = 128;
  std::array<int32_t, kTokensAtOnce * kMaxNgramColumns> wanted;
  for (int first = 0; first < batch.num_tokens; first += kTokensAtOnce) {
    const int end = std::min(first + kTokensAtOnce, batch.num_tokens);
    size_t count = 0;
    for (int row = first; row < end; ++row) {
      const auto classes = RecentClasses(batch, args, row);
      const auto class_at = [&](int age) { return classes[age]; };
      for (int column = 0; column < args.hash.columns(); ++column) {
        wanted[count++] = args.hash.Row(column, class_at);
      }
    }
    args.table->Read(std::span(wanted).first(count), args.out.Rows(first, end - first));
  }
  for (int row = 0; row < batch.num_tokens; ++row) {
    KeptClass(batch, args.recent, row, 0) = ClassBefore(batch, args, row, 0);
    if (args.tokens[row] == kImageToken) std::ranges::fill(RowOf(args.out, row), 0.0F);
  }
}

void AddMemoryToRow(const AddMemoryArgs& args, int64_t row) {
  const int64_t d = args.streams.cols / kStreams;
  const ConstVector value = Block(RowOf(args.memory, row), kStreams, d);
  for (int i = 0; i < kStreams; ++i) {
    const Vector stream = Block(RowOf(args.streams, row), i, d);
    const ConstVector key = Block(RowOf(args.memory, row), i, d);
    double sum = 0;
    for (int64_t col = 0; col < d; ++col) {
      sum += stream[col] * args.stream_gains[i * d + col] * key[col] * args.key_gains[i * d + col];
    }
    const float z = static_cast<float>(sum / std::sqrt(d)) * InverseRms(stream, args.eps) *
                    InverseRms(key, args.eps);
    const float root = std::sqrt(std::max(std::fabs(z), 1e-6F));
    AddScaled(Sigmoid(z < 0 ? -root : root), value, stream);
  }
}

}  // namespace hadal::reference
