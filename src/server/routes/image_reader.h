// Reads the images of one request into its conversation, on the thread that parses the request.
// Only an image's own bytes are taken: no URL is fetched, and no file is read.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/image.h"
#include "server/request_json.h"
#include "text/conversation.h"

namespace hadal {

class ServedModel;

bool SeesImages(const ServedModel& model);

class ImageReader {
 public:
  // Borrows `conversation`.
  ImageReader(const ServedModel& model, Conversation& conversation);

  // The mark that stands for a part's image in the text of a message. Nothing if the model does not
  // see, or the part has no image. Throws FieldError for one that is broken or beyond the limits.
  std::optional<std::string> Read(const Field& part);

 private:
  Image Decode(std::string_view base64);

  std::optional<ImageGeometry> geometry_;
  Conversation& conversation_;
  int64_t num_pixels_ = 0;
};

}  // namespace hadal
