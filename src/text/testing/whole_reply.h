// Parses a finished reply in one go.
#pragma once

#include <gtest/gtest.h>

#include <span>
#include <string>
#include <vector>

#include "text/output_parser.h"

namespace hadal {

struct WholeReply {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;
};

inline WholeReply ParseWholeReply(const Tokenizer& tokenizer, const ReplySyntax& syntax,
                                  std::span<const int32_t> tokens) {
  OutputParser parser(tokenizer, syntax);
  std::vector<OutputDelta> deltas;
  parser.Push(tokens, deltas);
  parser.Finish(deltas);
  WholeReply reply;
  for (const OutputDelta& delta : deltas) {
    using enum OutputDelta::Kind;
    if (delta.kind == kReasoning) reply.reasoning += delta.text;
    if (delta.kind == kContent) reply.content += delta.text;
    if (delta.kind == kCallName) reply.calls.push_back({.name = delta.text});
    if (delta.kind == kCallArguments) reply.calls.at(delta.call_index).arguments += delta.text;
  }
  EXPECT_EQ(parser.made_calls(), !reply.calls.empty());
  return reply;
}

}  // namespace hadal
