#include "text/testing/vocabularies.h"

#include <cstdlib>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/testing/shared_data.h"
#include "base/testing/temp_folder.h"
#include "text/bpe/definition.h"
#include "text/markers.h"
#include "text/scan.h"
#include "text/utf8.h"

namespace hadal {
namespace {

using nlohmann::json;

std::string InAlphabet(std::string_view bytes) {
  std::string entry;
  for (const char byte : bytes) AppendUtf8(ByteToAlphabet(byte), entry);
  return entry;
}

Tokenizer WithControlTokens(const MergeList& merges) {
  using namespace marker;
  return {
      TokenizerFile(merges, {kBos,         kEos,       kUser,           kAssistant,  kThinkBegin,
                             kThinkEnd,    kDsml,      kLatestReminder, kCallsBegin, kCallsEnd,
                             kCallBegin,   kCallEnd,   kOutputsBegin,   kOutputsEnd, kOutputBegin,
                             kOutputEnd,   kFimBegin,  kFimHole,        kFimEnd,     kCallSeparator,
                             kChatMlBegin, kChatMlEnd, kSystem}),
      json::object()};
}

}  // namespace

json TokenizerFile(const MergeList& merges, const std::vector<std::string_view>& added) {
  json file = {{"pre_tokenizer", {{"type", "ByteLevel"}, {"use_regex", false}}},
               {"model", {{"type", "BPE"}, {"merges", json::array()}}}};
  json& vocab = file["model"]["vocab"];
  int id = 0;
  for (; id < 256; ++id) vocab[InAlphabet(std::string(1, static_cast<char>(id)))] = id;
  for (const auto& [left, right] : merges) {
    if (vocab.emplace(InAlphabet(left + right), id).second) ++id;
    file["model"]["merges"].push_back(json::array({InAlphabet(left), InAlphabet(right)}));
  }
  for (const std::string_view spelling : added) {
    file["added_tokens"].push_back(
        {{"id", id++}, {"content", spelling}, {"special", Contains(spelling, "sentence")}});
  }
  return file;
}

const Tokenizer& ByteTokenizer() {
  static const Tokenizer tokenizer = WithControlTokens({});
  return tokenizer;
}

const Tokenizer& MergingTokenizer() {
  static const Tokenizer tokenizer = WithControlTokens({{"\n", "\n"},
                                                        {".", "\n\n"},
                                                        {">", "\n"},
                                                        {"\"", ">\n"},
                                                        {"<", "/"},
                                                        {"1", "</"},
                                                        {"\n\n", "<"},
                                                        {"`", "`"},
                                                        {"``", "`"},
                                                        {"}", "\n"},
                                                        {" ", "\xF0"},
                                                        {"\xA9", "!"}});
  return tokenizer;
}

const Tokenizer& RealTokenizer(const std::string& generation) {
  static std::map<std::string, Tokenizer> loaded;
  if (!loaded.contains(generation)) {
    const auto source = kSharedFolder / "data/chat/tokenizer" / generation;
    const TempFolder folder;
    const std::string unpack = fmt::format("gzip -dc '{}/tokenizer.json.gz' > '{}/tokenizer.json'",
                                           source.string(), folder.path().string());
    HADAL_CHECK(std::system(unpack.c_str()) == 0);  // NOLINT(bugprone-command-processor)
    std::filesystem::copy(source / "tokenizer_config.json", folder.path());
    loaded.emplace(generation, Tokenizer::Load(folder.path()));
  }
  return loaded.at(generation);
}

std::vector<nlohmann::ordered_json> ReadJsonLines(const std::filesystem::path& path) {
  std::vector<nlohmann::ordered_json> values;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    values.push_back(nlohmann::ordered_json::parse(line));
  }
  HADAL_CHECK(!values.empty(), "{}", path.string());
  return values;
}

}  // namespace hadal
