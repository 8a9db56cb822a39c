#include "cli/launch_line.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>
#include <system_error>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "base/socket.h"
#include "cli/flag_group.h"

namespace hadal {
namespace {

// Their fields may come in several flags, and are merged.
constexpr std::string_view kJsonFlags =
    "--default-chat-template-kwargs --override-generation-config";
// Other programs for reading the same files.
constexpr std::string_view kSafetensorsLoaders =
    "hf fastsafetensors instanttensor runai_streamer layered";
// Fields of --speculative-config that change only the speed.
constexpr std::string_view kDrafterTuning =
    "draft_sample_method attention_backend moe_backend enforce_eager draft_tensor_parallel_size "
    "disable_padded_drafter_batch use_local_argmax_reduction max_model_len quantization "
    "num_speculative_tokens_per_batch_size disable_by_batch_size enable_adaptive_verification";
constexpr int kVllmMasterPort = 29501;

bool IsAmong(std::string_view list, std::string_view word) {
  return std::ranges::count(WordsOf(list), word) > 0;
}

std::optional<bool> TruthOf(const std::vector<std::string>& values) {
  if (values.empty()) return true;
  const std::string word = AsciiLower(values.front());
  if (IsAmong("true yes on 1", word)) return true;
  if (IsAmong("false no off 0", word)) return false;
  return std::nullopt;
}

// "--flag", or "--flag=value".
FlagUse UseWrittenAs(std::string_view text) {
  const size_t equals = text.find('=');
  FlagUse use = {.name = std::string(text.substr(0, equals))};
  if (equals != std::string_view::npos) use.values.emplace_back(text.substr(equals + 1));
  return use;
}

// `--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`.
FlagUse WithFieldAsJson(FlagUse use) {
  if (use.name.find('.') == std::string::npos) return use;
  std::string text = Dump(JsonOfWord(use.values.empty() ? "" : use.values.front()));
  std::string opening;
  size_t depth = 0;
  for (size_t dot = use.name.find('.'); dot != std::string::npos; ++depth) {
    const size_t next = use.name.find('.', dot + 1);
    opening += "{" + Dump(use.name.substr(dot + 1, next - dot - 1)) + ":";
    dot = next;
  }
  return {use.name.substr(0, use.name.find('.')), {opening + text + std::string(depth, '}')}};
}

Json ParseFlagObject(const std::string& name, const std::string& text) {
  Json json = ParseClientJson(text, name);
  if (!json.is_object()) Fail(ErrorCode::kInvalidArgument, "{}: expected a JSON object", name);
  return json;
}

// vLLM and SGLang ship such templates because the checkpoints' own lack tools. Ours do not.
bool IsAbsentExampleTemplate(const std::filesystem::path& path) {
  std::error_code error;
  return path.filename().string().starts_with("tool_chat_template_deepseek") &&
         !std::filesystem::exists(path, error);
}

class Translator {
 public:
  explicit Translator(const FlagVocabulary& vocabulary) : vocabulary_(vocabulary) {}

  TranslatedLine Run(const SplitLine& line) {
    for (const FlagUse& use : line.flags) {
      if (use.name == "--config") ApplyConfigFile(use.values.front());
    }
    for (Emitted& emitted : output_) emitted.is_from_file = true;
    std::vector<std::string> positionals = line.positionals;
    if (positionals.size() > vocabulary_.num_files) Withdraw("--model-path");
    for (const FlagUse& use : line.flags) {
      if (use.name != "--config") Apply(use);
    }
    if (!master_host_.empty()) {
      Apply({"--dist-init-addr", {SocketAddress{master_host_, master_port_}.ToString()}});
    }
    MoveModelFirst(positionals);
    RequireServedModel(positionals.empty() ? "" : positionals.front());

    TranslatedLine result;
    for (const std::string& word : positionals) {
      result.arguments.push_back(word.starts_with('-') && word != "-" ? "./" + word : word);
    }
    for (const auto& [use, is_from_file] : output_) {
      if (use.values.empty()) result.arguments.push_back(use.name);
      for (const std::string& value : use.values) {
        result.arguments.insert(result.arguments.end(), {use.name, value});
      }
    }
    for (const auto& [reason, names] : ignored_) {
      result.notes.push_back(fmt::format("ignoring{}: {}", names, reason));
    }
    return result;
  }

 private:
  struct Emitted {
    FlagUse use;
    bool is_from_file = false;
  };
  // A flag that is refused unless it names the model that is served.
  struct OtherModel {
    std::string flag, name;
    std::string_view reason;
  };

  void ApplyConfigFile(const std::string& path) {
    for (FlagUse& use : ReadConfigFile(path)) {
      use.name = NormalFlagName(use.name);
      try {
        if (use.name == "--config") Fail(ErrorCode::kInvalidArgument, "it cannot name another");
        // Most likely an unset variable of a template, which must not leave the server open.
        if (use.values.empty() && use.name.starts_with("--api-key")) {
          Fail(ErrorCode::kInvalidArgument, "{} needs a value", use.name);
        }
        if (!use.values.empty()) Apply(use);
      } catch (const Error& error) {
        Fail(error.code(), "{}: {}", path, error.what());
      }
    }
  }

  void Apply(const FlagUse& given) {
    FlagUse use = WithFieldAsJson(given);
    const std::optional<Takes> takes = vocabulary_.Find(use.name);
    if (takes && takes != Takes::kNothing) {
      // A list in a config file, for a flag that takes its items with commas.
      if (takes == Takes::kValue) use.values = {fmt::to_string(fmt::join(use.values, ","))};
      return ApplyKnown(use);
    }
    const std::string opposite = OppositeFlagName(use.name);
    if (!takes && vocabulary_.Find(opposite) != Takes::kNothing) {
      vocabulary_.FailOnUnknown(use.name);
    }
    const std::optional<bool> is_on = TruthOf(use.values);
    if (!is_on) {
      const ForeignFlags* foreign = ForeignMeaning(use.name);
      if (foreign != nullptr && foreign->treatment == Treatment::kRefused) ApplyKnown({use.name});
      Fail(ErrorCode::kInvalidArgument, "{} is a switch; expected no value, true or false",
           use.name);
    }
    *is_on ? Switch(use.name, opposite) : Switch(opposite, use.name);
  }

  // Either may be a name that exists only as the other's opposite.
  void Switch(const std::string& on, const std::string& off) {
    const ForeignFlags* foreign = ForeignMeaning(off);
    const bool is_alias = foreign != nullptr && foreign->treatment == Treatment::kAlias;
    Withdraw(is_alias ? UseWrittenAs(foreign->text).name : off);
    if (vocabulary_.Find(on)) return ApplyKnown({on});
    if (foreign != nullptr && foreign->treatment == Treatment::kIgnored) {
      Ignore(on, "Hadal has no such switch");
    }
  }

  const ForeignFlags* ForeignMeaning(const std::string& name) const {
    return vocabulary_.own.contains(name) ? nullptr : FindForeignFlags(name);
  }

  void ApplyKnown(const FlagUse& use) {
    if (vocabulary_.own.contains(use.name)) return ApplyOwn(use);
    const ForeignFlags* foreign = FindForeignFlags(use.name);
    if (foreign == nullptr) return Ignore(use.name, "it is for hadal serve");
    const std::string value = use.values.empty() ? "" : use.values.front();
    if (ApplySpecialValue(use.name, value, *foreign)) return;
    switch (foreign->treatment) {
      case Treatment::kAlias: {
        FlagUse other = UseWrittenAs(foreign->text);
        if (other.values.empty()) other.values = use.values;
        if (!vocabulary_.Find(other.name.substr(0, other.name.find('.')))) {
          vocabulary_.FailOnUnknown(use.name);
        }
        return Apply(other);
      }
      case Treatment::kRead:
        return Read(use.name, value, foreign->text);
      case Treatment::kIgnored:
        return Ignore(use.name, foreign->text);
      case Treatment::kRefused:
        Refuse(use.name, value, foreign->text);
    }
  }

  bool ApplySpecialValue(const std::string& name, const std::string& value,
                         const ForeignFlags& foreign) {
    for (const std::string_view special : WordsOf(foreign.special_values)) {
      if (special == kServedModelValue) {
        other_models_.push_back({name, value, foreign.text});
        return true;
      }
      const size_t colon = special.find(':');
      // As JSON, so that 1.0 is 1.
      if (JsonOfWord(std::string(special.substr(0, colon))) != JsonOfWord(AsciiLower(value))) {
        continue;
      }
      if (colon != std::string_view::npos) {
        Apply(UseWrittenAs(special.substr(colon + 1)));
      } else if (foreign.treatment == Treatment::kRefused) {
        Ignore(name, foreign.text);
      }
      return true;
    }
    return false;
  }

  // Hadal's own flags, which may have another server's values.
  void ApplyOwn(FlagUse use) {
    if (use.values.size() > 1 && vocabulary_.own.at(use.name) == Takes::kValue) {
      use.values.resize(1);
      if (use.name == "--served-model-name") {
        Ignore("the further values of --served-model-name", "a request may name any model");
      }
    }
    const std::string value = use.values.empty() ? "" : use.values.front();
    if (use.name == "--load-format" && IsAmong(kSafetensorsLoaders, AsciiLower(value))) {
      use.values = {"auto"};
    }
    if (use.name == "--chat-template" && IsAbsentExampleTemplate(value)) {
      return Ignore(use.name, "Hadal writes this model's tools and calls without that file");
    }
    if (IsAmong(kJsonFlags, use.name)) {
      Json merged = Json::object();
      for (const Emitted& earlier : output_) {
        if (earlier.use.name == use.name) merged = JsonOfWord(earlier.use.values.front());
      }
      merged.update(ParseFlagObject(use.name, value));
      use.values = {Dump(merged)};
      Withdraw(use.name);
    }
    std::erase_if(output_, [&](const Emitted& earlier) {
      return earlier.is_from_file && earlier.use.name == use.name;
    });
    output_.push_back({std::move(use)});
  }

  void Read(const std::string& name, const std::string& value, std::string_view reason) {
    if (name == "--master-addr") {
      master_host_ = value;
    } else if (name == "--master-port") {
      master_port_ = NamingFlag(name, [&] { return ParseCount(value, 1, 65535); });
    } else if (name == "--cache-ram" || name == "-cram") {
      const double mebibytes = NamingFlag(name, [&] { return ParseCount(value, 0); });
      Apply({"--hicache-size", {fmt::to_string(mebibytes * 0x1p20 / 1e9)}});
    } else {
      const Json named = {{name, ParseFlagObject(name, value)}};
      for (const auto& [key, field] : Field(named)[name].Members()) {
        if (!field) continue;
        const bool is_known = name == "--reasoning-config" ? IsOwnReasoning(key, field)
                                                           : ReadDrafterField(key, field, reason);
        if (!is_known) field.Unsupported(reason);
      }
    }
  }

  static bool IsOwnReasoning(const std::string& key, const Field& field) {
    if (key == "reasoning_start_str") return field.IsBlank() || field.String() == "<think>";
    if (key == "reasoning_end_str") return field.IsBlank() || field.String() == "</think>";
    return key == "reasoning_parser";
  }

  bool ReadDrafterField(const std::string& key, const Field& field, std::string_view reason) {
    if (key == "num_speculative_tokens") {
      Apply({"--speculative-num-steps", {std::to_string(field.Int(0).value_or(0))}});
    } else if (key == "model") {
      other_models_.push_back({"--speculative-config.model", field.String(), reason});
    } else if (key == "method") {
      return IsAmong("mtp deepseek_mtp dspark", field.Keyword());
    } else if (key == "rejection_sample_method") {
      return field.Keyword() != "synthetic";
    } else if (IsAmong(kDrafterTuning, key)) {
      Ignore("--speculative-config." + key, reason);
    } else {
      return false;
    }
    return true;
  }

  void MoveModelFirst(std::vector<std::string>& positionals) {
    std::optional<std::string> model;
    for (const Emitted& emitted : output_) {
      if (emitted.use.name == "--model-path") model = emitted.use.values.front();
    }
    if (!model) return;
    if (positionals.size() > vocabulary_.num_files) {
      Fail(ErrorCode::kInvalidArgument, "give either MODEL or --model-path, and not both");
    }
    Withdraw("--model-path");
    positionals.insert(positionals.begin(), *model);
  }

  void RequireServedModel(const std::filesystem::path& model) const {
    for (const OtherModel& other : other_models_) {
      std::error_code error;
      if (model == other.name || std::filesystem::equivalent(model, other.name, error)) continue;
      Refuse(other.flag, other.name, other.reason);
    }
  }

  [[noreturn]] static void Refuse(const std::string& name, const std::string& value,
                                  std::string_view reason) {
    Fail(ErrorCode::kUnsupported, "{}{}{} is not supported: {}", name, value.empty() ? "" : " ",
         value, reason);
  }

  void Withdraw(const std::string& name) {
    std::erase_if(output_, [&](const Emitted& earlier) { return earlier.use.name == name; });
  }

  void Ignore(const std::string& name, std::string_view reason) { ignored_[reason] += " " + name; }

  const FlagVocabulary& vocabulary_;
  std::vector<Emitted> output_;
  std::vector<OtherModel> other_models_;
  std::string master_host_;
  int master_port_ = kVllmMasterPort;
  std::map<std::string_view, std::string> ignored_;  // Names, by reason.
};

}  // namespace

TranslatedLine TranslateLaunchLine(std::span<const std::string> words,
                                   const FlagVocabulary& vocabulary) {
  return Translator(vocabulary).Run(SplitWords(words, vocabulary));
}

}  // namespace hadal
