// Reads the images of one request into its conversation, on the thread that parses the request.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/image.h"
#include "server/request_json.h"
#include "text/conversation.h"

namespace hadal {

class ImageSources;
class ServedModel;

bool SeesImages(const ServedModel& model);

class ImageReader {
 public:
  // Borrows both.
  ImageReader(const ServedModel& model, Conversation& conversation);

  // The mark that stands for a part's image in the text of a message. Nothing if the model does not
  // see, or the part has no image. Throws FieldError for one that is broken or beyond the limits.
  std::optional<std::string> Read(const Field& part);

 private:
  std::string ReadAddress(const Field& address) const;
  Image Decode(std::string_view file);

  const ImageSources& sources_;
  std::chrono::steady_clock::time_point deadline_;
  std::optional<ImageGeometry> geometry_;
  Conversation& conversation_;
  int64_t num_pixels_ = 0;
};

}  // namespace hadal
