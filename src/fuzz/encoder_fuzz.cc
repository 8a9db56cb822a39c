// Parts: config.json; tokenizer_config.json, with its chat template; the Python encoder's source.
#include "fuzz/input.h"
#include "text/prompt_encoder.h"
#include "text/testing/vocabularies.h"

namespace hadal {

void Fuzz(FuzzInput input) {
  const std::string_view config = input.Part();
  const std::string_view tokenizer_config = input.Part();
  const std::string_view source = input.Rest();
  const auto& folder = PlaceFiles({{"config.json", config},
                                   {"tokenizer_config.json", tokenizer_config},
                                   {kV32EncoderFile, source},
                                   {"encoding/encoding_dsv4.py", source}});
  const PromptEncoder encoder = PromptEncoder::Load(folder, ByteTokenizer());
  HADAL_CHECK(!encoder.Describe().empty());
  Conversation conversation = {
      .messages = {{.content = "Hello"}}, .thinking = true, .effort = Effort::kMax};
  HADAL_CHECK(!encoder.Encode(conversation).tokens.empty());
  conversation.tools = {{"f", R"({"name": "f"})"}};
  HADAL_CHECK(!encoder.Encode(conversation).tokens.empty());
}

}  // namespace hadal
