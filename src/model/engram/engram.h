// Engram: rows of a very large table, chosen by hashes of the latest few tokens, which each stream
// takes up as far as it matches them. Every rank computes all of it.
#pragma once

#include <string>

#include "model/builder.h"
#include "model/layers/projections.h"

namespace hadal {

class Engram {
 public:
  // `classes` is from DeclareTokenClasses.
  Engram(Builder& builder, const std::string& module, const EngramConfig::Table& table,
         const int32_t* classes);

  // Comes once before each AddTo, and after that of the table before.
  void Request(const Pass& pass) const { pass.backend.RequestNgrams(pass.batch, LookUpFor(pass)); }
  // `streams` is [T, kStreams * d], act.
  void AddTo(const Pass& pass, const Tensor& streams) const;

 private:
  LookUpNgramsArgs LookUpFor(const Pass& pass) const;

  LookUpNgramsArgs look_up_;
  const RingCache* recent_;
  LinearLayer wkv_;
  AddMemoryArgs add_;
};

// [vocab_size]. The tables of a model share it.
const int32_t* DeclareTokenClasses(Builder& builder);

}  // namespace hadal
