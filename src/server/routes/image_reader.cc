#include "server/routes/image_reader.h"

#include <memory>
#include <semaphore>

#include "base/ascii.h"
#include "image/canvas.h"
#include "image/decode.h"
#include "server/served_model.h"

namespace hadal {
namespace {

constexpr size_t kMaxImageFileBytes = size_t{20} << 20;
constexpr size_t kMaxImagesInRequest = 100;
constexpr int64_t kMaxPixelsInRequest = 400'000'000;
constexpr std::chrono::seconds kTimeToFetch{10};  // All of a request's images.

// A small file can hold a large image, so a body's size does not bound the memory that decoding
// takes. These turns do.
class LargeImageTurn {
 public:
  static constexpr int64_t kLeastPixels = 9'000'000;

  LargeImageTurn() { Turns().acquire(); }
  ~LargeImageTurn() { Turns().release(); }
  LargeImageTurn(const LargeImageTurn&) = delete;
  LargeImageTurn& operator=(const LargeImageTurn&) = delete;

 private:
  static std::counting_semaphore<>& Turns() {
    static std::counting_semaphore<> turns(2);
    return turns;
  }
};

// Where Chat, Responses, Messages and vLLM's parts have an image's address.
Field AddressOfImage(const Field& part) {
  const Field holder = part["image_url"].Or(part["source"]).Or(part[part["type"].Keyword()]);
  return (holder.IsObject() ? holder["url"].Or(holder["file_id"]) : holder)
      .Or(part["url"])
      .Or(part["file_id"]);
}

}  // namespace

bool SeesImages(const ServedModel& model) {
  return model.engine().info().images && model.has_tokenizer() &&
         model.encoder().format() == ChatFormat::kV41;
}

ImageReader::ImageReader(const ServedModel& model, Conversation& conversation)
    : sources_(model.image_sources()),
      deadline_(std::chrono::steady_clock::now() + kTimeToFetch),
      conversation_(conversation) {
  if (SeesImages(model)) geometry_ = model.engine().info().images;
}

std::optional<std::string> ImageReader::Read(const Field& part) {
  if (!geometry_) return std::nullopt;
  // Messages has the data in a source, and MCP in the part itself.
  const Field data = (part["source"].IsObject() ? part["source"] : part)["data"];
  const Field address = AddressOfImage(part);
  if (!data && !address) return std::nullopt;
  if (conversation_.images.size() == kMaxImagesInRequest) {
    part.Reject(fmt::format("a request may have {} images", kMaxImagesInRequest));
  }
  try {
    const std::string file = data ? DecodeBase64(data.String()) : ReadAddress(address);
    conversation_.images.push_back(std::make_shared<const Image>(Decode(file)));
  } catch (const FieldError&) {
    throw;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kUnsupported) address.Unsupported(error.what());
    if (error.code() != ErrorCode::kInvalidArgument) throw;
    part.Reject(error.what());
  }
  conversation_.image_token = geometry_->token_id;
  return ImageMark(conversation_.images.size() - 1);
}

std::string ImageReader::ReadAddress(const Field& address) const {
  const std::string url = address.String();
  if (AsciiLower(url.substr(0, 5)) != "data:") {
    return sources_.Read(url, {kMaxImageFileBytes, deadline_});
  }
  const size_t comma = url.find(',');
  if (comma == std::string::npos || !AsciiLower(url.substr(0, comma)).ends_with(";base64")) {
    address.Reject("a data URL must have ;base64, before its data");
  }
  return DecodeBase64(std::string_view(url).substr(comma + 1));
}

Image ImageReader::Decode(std::string_view file) {
  if (file.size() > kMaxImageFileBytes) {
    Fail(ErrorCode::kInvalidArgument, "the image has {} bytes, and the limit is {}", file.size(),
         kMaxImageFileBytes);
  }
  std::optional<LargeImageTurn> turn;
  const Bitmap bitmap = DecodeImage(file, [&](int64_t pixels) {
    num_pixels_ += pixels;
    if (num_pixels_ > kMaxPixelsInRequest) {
      Fail(ErrorCode::kInvalidArgument, "the images of a request may have {} pixels in all",
           kMaxPixelsInRequest);
    }
    if (pixels >= LargeImageTurn::kLeastPixels) turn.emplace();
  });
  return FitToCanvas(bitmap, *geometry_);
}

}  // namespace hadal
