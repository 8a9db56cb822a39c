#include "backend/experts/profile.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "base/portable.h"

namespace hadal::experts {
namespace {

constexpr std::string_view kProfileMagic = "HADALEXP";
constexpr size_t kProfileHeaderBytes = kProfileMagic.size() + 2 * sizeof(uint64_t);

std::string EncodeProfile(uint64_t key, std::span<const float> chances) {
  uint64_t checksum = key;
  for (const float chance : chances) checksum = MixBits(checksum + std::bit_cast<uint32_t>(chance));
  std::string bytes(kProfileMagic);
  bytes.append(reinterpret_cast<const char*>(&checksum), sizeof(checksum));
  bytes.append(reinterpret_cast<const char*>(&key), sizeof(key));
  return bytes.append(reinterpret_cast<const char*>(chances.data()), chances.size_bytes());
}

}  // namespace

std::optional<std::vector<float>> ReadProfile(const std::filesystem::path& path, uint64_t key,
                                              size_t num_experts) {
  std::vector<float> chances(num_experts);
  const size_t size = kProfileHeaderBytes + num_experts * sizeof(float);
  try {
    const std::string bytes = File(path, File::Mode::kRead).Read(0, static_cast<int64_t>(size) + 1);
    if (bytes.size() != size) return std::nullopt;
    std::memcpy(chances.data(), bytes.data() + kProfileHeaderBytes, num_experts * sizeof(float));
    if (bytes != EncodeProfile(key, chances)) return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
  if (!std::ranges::all_of(chances, [](float chance) { return chance >= 0; })) return std::nullopt;
  for (float& chance : chances) chance = std::min(chance, 1.0F);
  return chances;
}

void WriteProfile(const std::filesystem::path& path, uint64_t key, std::span<const float> chances) {
  try {
    WriteFile(path, EncodeProfile(key, chances));
  } catch (const Error& error) {
    Log(LogLevel::kDebug, "the placement of experts was not saved: {}", error.what());
  }
}

}  // namespace hadal::experts
