#include "checkpoint/gguf/model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "base/file.h"
#include "checkpoint/gguf/config.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/shards.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

constexpr int kFoldersAbove = 2;
constexpr int64_t kMostGgufLayers = 1 << 16;

// A folder that cannot be listed has nothing to offer.
std::vector<std::string> NamesIn(const fs::path& folder) {
  try {
    return ListFolder(folder);
  } catch (const Error&) {
    return {};
  }
}

bool IsFolder(const fs::path& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

bool HasAnyWord(std::string_view name, std::initializer_list<std::string_view> words) {
  const std::string lower = AsciiLower(name);
  return std::ranges::any_of(
      words, [&](std::string_view word) { return lower.find(word) != std::string::npos; });
}

// The GGUF files that have one of `words` in their name or are in a folder that has: those beside
// the model first, and then those above it. A snapshot of the Hub is not left.
std::vector<fs::path> Neighbours(const fs::path& model,
                                 std::initializer_list<std::string_view> words) {
  std::vector<fs::path> found;
  fs::path folder = model.parent_path();
  for (int level = 0; level <= kFoldersAbove; ++level) {
    std::vector<std::string> names;
    for (const std::string& name : NamesIn(folder.empty() ? "." : folder)) {
      if (name.starts_with('.') || !HasAnyWord(name, words)) continue;
      if (IsGgufName(name)) {
        names.push_back(name);
      } else if (name.size() <= 8) {  // A longer one is the folder of another model.
        for (const std::string& inner : NamesIn(folder / name)) {
          if (IsGgufName(inner) && !inner.starts_with('.')) names.push_back(fs::path(name) / inner);
        }
      }
    }
    SortByKinship(model.filename().native(), names);
    for (const std::string& name : names) {
      if (FirstPartOf(name) == name && folder / name != model) found.push_back(folder / name);
    }
    const fs::path here = fs::absolute(folder / "x").lexically_normal().parent_path();
    if (!here.has_relative_path() || here.parent_path().filename() == "snapshots") break;
    folder = here.parent_path();
  }
  return found;
}

class GgufOpener {
 public:
  explicit GgufOpener(const GgufPreparer& prepare) : prepare_(prepare) {}

  std::unique_ptr<GgufFile> Open(const fs::path& path) const {
    if (prepare_) prepare_(path);
    return std::make_unique<GgufFile>(path);
  }

  GgufSet WithOtherParts(std::unique_ptr<GgufFile> first) const {
    const GgufKeys& keys = first->keys();
    const int64_t count = std::max<int64_t>(keys.Integer("split.count", 1), 1);
    if (count > kMaxGgufParts) {
      keys.Reject("split.count", fmt::format("is {}, and the limit is {}", count, kMaxGgufParts));
    }
    if (const int64_t number = keys.Integer("split.no", 0); number != 0) {
      Fail(ErrorCode::kInvalidArgument, "{}: is part {} of {}; give the first part",
           first->path().string(), static_cast<uint64_t>(number) + 1, count);
    }
    GgufSet set;
    Add(std::move(first), set);
    for (int number = 1; number < count; ++number) Add(OpenPart(*set.files[0], number, count), set);
    const int64_t found = std::ssize(set.tensors);
    if (const int64_t listed = keys.Integer("split.tensors.count", found);
        count > 1 && listed != found) {
      keys.Reject("split.tensors.count",
                  fmt::format("is {}, but the parts have {}", listed, found));
    }
    return set;
  }

  static void Add(std::unique_ptr<GgufFile> file, GgufSet& set) {
    for (const GgufTensor& tensor : file->Tensors()) {
      if (!set.tensors.emplace(tensor.name, tensor).second) tensor.Reject("is there twice");
      if (std::ssize(set.tensors) > kMaxGgufTensors) {
        tensor.Reject(fmt::format("passes the limit of {} tensors", kMaxGgufTensors));
      }
    }
    set.files.push_back(std::move(file));
  }

 private:
  // `number` counts from 0.
  std::unique_ptr<GgufFile> OpenPart(const GgufFile& first, int number, int64_t count) const {
    const std::optional<GgufPartName> name = GgufPartName::Parse(first.path().native());
    if (!name || name->count != count) {
      Fail(ErrorCode::kInvalidArgument,
           "{}: is the first of {} parts, so its name must end in -00001-of-{:05}.gguf",
           first.path().string(), count, count);
    }
    const auto is_the_part = [&](const GgufFile& file) {
      const GgufKeys& keys = file.keys();
      return keys.Integer("split.no", 0) == number && keys.Integer("split.count", 1) == count &&
             keys.Integer("split.tensors.count", 0) ==
                 first.keys().Integer("split.tensors.count", 0);
    };
    const fs::path path = name->Of(number + 1);
    if (std::error_code error; fs::exists(path, error)) {
      std::unique_ptr<GgufFile> file = Open(path);
      if (is_the_part(*file)) return file;
      Fail(ErrorCode::kInvalidArgument, "{}: by its split keys it is not part {} of {}",
           path.string(), number + 1, first.path().filename().string());
    }
    // Quantisations share the part with the Engram tables, which then has a name of its own.
    for (const fs::path& other : Neighbours(first.path(), {"engram"})) {
      if (std::unique_ptr<GgufFile> file = Open(other); is_the_part(*file)) return file;
    }
    Fail(ErrorCode::kNotFound, "{}: part {} of {} is missing; is the download complete?",
         path.string(), number + 1, count);
  }

  const GgufPreparer& prepare_;
};

bool HasEntry(const GgufFile& file, std::string_view name) {
  return std::ranges::count(file.entries(), name, &GgufEntry::name) > 0;
}

// Whether the other file agrees with the model on a key, which each has under its architecture.
bool Agree(const GgufSet& model, const GgufFile& other, std::string_view key) {
  const std::string theirs = fmt::format("{}.{}", other.keys().Text("general.architecture"), key);
  const int64_t value = other.keys().Integer(theirs, 0);
  return value == 0 ||
         model.keys().Integer(fmt::format("{}.{}", model.architecture(), key), value) == value;
}

int64_t ExtentOfEmbedding(const GgufSet& model, size_t axis) {
  const GgufTensor* embedding = model.Find("token_embd.weight");
  return embedding != nullptr && embedding->shape.size() == 2 ? embedding->shape[axis] : 0;
}

bool IsDrafterOf(const GgufSet& model, const GgufFile& file) {
  const GgufKeys& keys = file.keys();
  const std::string own = model.architecture();
  const std::string architecture = keys.Text("general.architecture");
  const int64_t tokens = keys.Count("tokenizer.ggml.tokens");
  if (!Agree(model, file, "attention.head_count") ||
      (tokens > 0 && tokens != ExtentOfEmbedding(model, 0))) {
    return false;
  }
  const int64_t width = ExtentOfEmbedding(model, 1);
  if (architecture == "dflash") {
    const bool for_v41 = keys.Flag("dflash.hyper_connection.single_pass", false);
    return own == (for_v41 ? "deepseek41" : "deepseek4") &&
           keys.Has("dflash.hyper_connection.count") &&
           keys.Flag("dflash.sample_from_anchor", true) &&
           keys.Integer("dflash.embedding_length", 0) == width;
  }
  for (const GgufEntry& entry : file.entries()) {  // ds4's.
    if (entry.name == "mtp.0.enorm.weight") return own == "deepseek4" && entry.shape[0] == width;
  }
  const int64_t extra = keys.Integer(own + ".nextn_predict_layers", 0);
  return architecture == own && extra > 0 && extra < kMostGgufLayers &&
         Agree(model, file, "embedding_length") &&
         keys.Integer(own + ".block_count", 0) == model.BackboneLayers() + extra &&
         HasEntry(file, fmt::format("blk.{}.nextn.enorm.weight", model.BackboneLayers())) &&
         !HasEntry(file, "blk.0.attn_norm.weight");
}

bool IsTowerOf(const GgufSet& model, const GgufFile& file) {
  return file.keys().Text("clip.projector_type", "") == "deepseek41v" &&
         file.keys().Integer("clip.vision.projection_dim", 0) == ExtentOfEmbedding(model, 1);
}

// The first neighbour that `fits`. Other models' files may lie there too, in any state.
std::optional<GgufSet> FindCompanion(GgufModel& model, const GgufOpener& opener,
                                     std::string_view role,
                                     std::initializer_list<std::string_view> words,
                                     bool (*fits)(const GgufSet&, const GgufFile&)) {
  for (const fs::path& path : Neighbours(model.main.path(), words)) {
    std::unique_ptr<GgufFile> file;
    try {
      file = opener.Open(path);
      if (!fits(model.main, *file)) {
        model.notes.push_back(fmt::format("{} is no {} for this model", path.string(), role));
        continue;
      }
    } catch (const Error& error) {
      // A failure of the network or the machine says nothing about the file.
      if (error.code() == ErrorCode::kUnavailable || error.code() == ErrorCode::kOverloaded) throw;
      model.notes.push_back(fmt::format("passing over a {}: {}", role, error.what()));
      continue;
    }
    model.notes.push_back(fmt::format("the {} is {}", role, path.string()));
    return opener.WithOtherParts(std::move(file));
  }
  return std::nullopt;
}

void AddEngramFile(GgufModel& model, const GgufOpener& opener) {
  constexpr std::string_view kKey = "deepseek41.engram.file";
  if (!model.main.keys().Has(kKey)) return;
  const fs::path name = fs::path(model.main.keys().Text(kKey)).filename();
  std::vector<fs::path> places = Neighbours(model.main.path(), {"engram"});
  places.insert(places.begin(), model.main.path().parent_path() / name);
  for (const fs::path& path : places) {
    if (std::error_code error; path.filename() != name || !fs::exists(path, error)) continue;
    model.notes.push_back(fmt::format("the Engram tables are in {}", path.string()));
    return GgufOpener::Add(opener.Open(path), model.main);
  }
  Fail(ErrorCode::kNotFound, "{}: its Engram tables are missing: {} is not beside it or above it",
       model.main.path().string(), name.string());
}

}  // namespace

std::optional<fs::path> FindGguf(const fs::path& path) {
  if (!IsFolder(path)) {
    std::error_code error;
    if (IsGgufName(path.native())) return FirstPartOf(path);
    // Ollama's store names its files by their hashes.
    if (fs::is_regular_file(path, error) &&
        File(path, File::Mode::kRead).Read(0, kGgufMagic.size()) == kGgufMagic) {
      return path;
    }
    return std::nullopt;
  }
  std::vector<std::string> names = NamesIn(path);
  if (HasSafetensors(names)) return std::nullopt;
  std::vector<std::string> models = ListGgufModels(names);
  if (models.empty() && std::ranges::count(names, kConfigFile) == 0) {
    for (const std::string& folder : std::exchange(names, {})) {
      if (folder.starts_with('.')) continue;
      for (const std::string& name : NamesIn(path / folder))
        names.push_back(fs::path(folder) / name);
    }
    models = ListGgufModels(names);
  }
  if (models.empty()) return std::nullopt;
  if (models.size() == 1) return path / models.front();
  Fail(ErrorCode::kInvalidArgument, "{}: holds {} GGUF models; give one of them, such as {}",
       path.string(), models.size(),
       fmt::join(std::span(models).first(std::min<size_t>(models.size(), 4)), " or "));
}

const GgufTensor* GgufSet::Find(std::string_view name) const {
  const auto found = tensors.find(name);
  return found == tensors.end() ? nullptr : &found->second;
}

int64_t GgufSet::BackboneLayers() const {
  const std::string prefix = architecture() + ".";
  const int64_t blocks =
      std::clamp<int64_t>(keys().Integer(prefix + "block_count", 0), 0, kMostGgufLayers);
  const std::string last = fmt::format("blk.{}.", blocks - 1);
  // ds4 announces an MTP layer that it neither counts nor holds.
  if (Find(last + "attn_norm.weight") != nullptr && Find(last + "nextn.enorm.weight") == nullptr) {
    return blocks;
  }
  return blocks -
         std::clamp<int64_t>(keys().Integer(prefix + "nextn_predict_layers", 0), 0, blocks);
}

GgufModel::GgufModel(const fs::path& first_part, const GgufPreparer& prepare) {
  if (std::error_code error;
      GgufPartName::Parse(first_part.native()) && !fs::exists(first_part, error)) {
    Fail(ErrorCode::kNotFound, "{}: the first part is missing; is the download complete?",
         first_part.string());
  }
  const GgufOpener opener(prepare);
  std::unique_ptr<GgufFile> first = opener.Open(first_part);
  if (first->keys().Integer("split.no", 0) == 0) RequireGgufArchitecture(first->keys());
  main = opener.WithOtherParts(std::move(first));
  const std::string architecture = main.architecture();
  if (architecture == "deepseek41") {
    AddEngramFile(*this, opener);
    vision = FindCompanion(*this, opener, "vision tower", {"mmproj"}, IsTowerOf);
  }
  const std::string own_mtp = fmt::format("blk.{}.nextn.enorm.weight", main.BackboneLayers());
  if (architecture.starts_with("deepseek") && main.Find(own_mtp) == nullptr) {
    drafter = FindCompanion(*this, opener, "drafter", {"dspark", "mtp"}, IsDrafterOf);
  }
}

std::vector<const GgufFile*> GgufModel::AllFiles() const {
  std::vector<const GgufFile*> all;
  for (const GgufSet* set : {&main, drafter ? &*drafter : nullptr, vision ? &*vision : nullptr}) {
    if (set == nullptr) continue;
    for (const auto& file : set->files) all.push_back(file.get());
  }
  return all;
}

}  // namespace hadal
