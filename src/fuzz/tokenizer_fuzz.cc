// Parts: tokenizer.json, or nothing for the toy model's; tokenizer_config.json; a text.
#include <algorithm>

#include "fuzz/input.h"
#include "text/detokenizer.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace hadal {
namespace {

// Decodes both ways, which must agree.
std::string Decode(const Tokenizer& tokenizer, std::span<const int32_t> tokens) {
  Detokenizer stream(tokenizer);
  std::string text;
  for (const int32_t token : tokens) {
    HADAL_CHECK(token >= 0 && token < tokenizer.size(), "{}", token);
    text += stream.Push(token);
  }
  text += stream.Flush();
  HADAL_CHECK(text == tokenizer.Decode(tokens));
  HADAL_CHECK(ValidUtf8Prefix(text) == text.size());
  return text;
}

void CheckRoundTrip(const Tokenizer& tokenizer, std::string_view text) {
  std::vector<int32_t> plain;
  tokenizer.AppendPlain(text, plain);
  HADAL_CHECK(std::ranges::none_of(plain, [&](int32_t id) { return tokenizer.IsSpecial(id); }));
  const std::string decoded = Decode(tokenizer, tokenizer.Encode(text));
  HADAL_CHECK(decoded == Decode(tokenizer, plain));
  HADAL_CHECK(decoded == text || ValidUtf8Prefix(text) < text.size());
}

}  // namespace

void Fuzz(FuzzInput input) {
  static const Tokenizer toy = Tokenizer::Load("examples/toy-v4");
  const std::string_view definition = input.Part();
  const std::string_view config = input.Part();
  if (definition.empty()) return CheckRoundTrip(toy, input.Rest());
  // A definition may normalise or leave bytes out, so its text need not come back.
  const Tokenizer tokenizer = Tokenizer::Load(
      PlaceFiles({{"tokenizer.json", definition}, {"tokenizer_config.json", config}}));
  Decode(tokenizer, tokenizer.EncodeWithBos(input.Rest()));
}

}  // namespace hadal
