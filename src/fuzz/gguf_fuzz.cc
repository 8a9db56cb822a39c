// The headers of up to three GGUF files, each from its magic on: a model, a drafter and a vision
// tower. Zeros stand for their data unless the input's length is a multiple of 16. A model that is
// accepted must give a plan, and load if it is small.
#include <array>
#include <string>

#include "backend/create.h"
#include "checkpoint/gguf/header.h"
#include "checkpoint/metadata.h"
#include "fuzz/input.h"
#include "model/model.h"
#include "text/prompt_encoder.h"

namespace hadal {

void Fuzz(FuzzInput input) {
  constexpr int64_t kDataBytes = 1 << 20;
  constexpr int64_t kMostLoadedBytes = 16 << 20;
  static const auto backend = CreateBackend({.device = Device::kReference});
  std::string_view rest = input.Rest();
  const bool has_data = rest.size() % 16 != 0;
  std::array<std::string_view, 3> headers;
  for (std::string_view& header : headers) {
    header = rest.substr(0, rest.find(kGgufMagic, 1));
    rest.remove_prefix(header.size());
  }
  // In the form of a snapshot, above which nothing is sought.
  const std::array<std::string_view, 3> names = {"snapshots/0/m.gguf", "snapshots/0/mtp-m.gguf",
                                                 "snapshots/0/mmproj.gguf"};
  const auto& folder =
      PlaceFiles({{names[0], headers[0]}, {names[1], headers[1]}, {names[2], headers[2]}});
  for (size_t i = 0; has_data && i < names.size() && !headers[i].empty(); ++i) {
    std::filesystem::resize_file(folder / names[i], headers[i].size() + kDataBytes);
  }
  const std::filesystem::path path = folder / names[0];

  HoldsGgufHeader(headers[0], kDataBytes);
  ModelMetadata(path).Notes();
  AllowRefusal([&] {
    const Tokenizer tokenizer = Tokenizer::Load(path);
    tokenizer.Decode(tokenizer.EncodeWithBos("ab 12"));
    PromptEncoder::Load(path, tokenizer).Describe();
  });
  Model model(*backend, {.path = path, .max_tokens = 8});
  const ModelPlan& plan = model.plan();
  if (plan.weight_bytes + plan.activation_bytes < kMostLoadedBytes) model.Load();
}

}  // namespace hadal
