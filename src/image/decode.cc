#include "image/decode.h"

#include <gif_lib.h>
#include <libexif/exif-data.h>
#include <openssl/evp.h>
#include <png.h>
#include <turbojpeg.h>
#include <webp/demux.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "base/error.h"

namespace hadal {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kExifHeader = "Exif\0\0"sv;

const uint8_t* BytesOf(std::string_view text) {
  return reinterpret_cast<const uint8_t*>(text.data());
}

template <typename T, typename Free>
std::unique_ptr<T, Free> Own(T* object, Free free) {
  return {object, free};
}

[[noreturn]] void FailBroken(std::string_view format, std::string_view problem) {
  Fail(ErrorCode::kInvalidArgument, "the {} image is broken: {}", format, problem);
}

Bitmap AdmitBitmap(int64_t width, int64_t height, const PixelGate& gate) {
  if (std::min(width, height) < 1 || std::max(width, height) > kMaxImageSide ||
      width * height > kMaxImagePixels) {
    Fail(ErrorCode::kInvalidArgument,
         "the image has {} x {} pixels, and the limits are 1 to {} on a side and {} in all", width,
         height, kMaxImageSide, kMaxImagePixels);
  }
  gate(width * height);
  return BlankBitmap(static_cast<int>(width), static_cast<int>(height));
}

// `exif` is a JPEG file, or starts with kExifHeader. What cannot be read counts as upright.
int ReadOrientation(std::string_view exif) {
  const auto data = Own(exif_data_new_from_data(BytesOf(exif), exif.size()), exif_data_unref);
  if (data == nullptr) return 1;
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  return exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
}

int ReadOrientationChunk(const uint8_t* bytes, size_t size) {
  std::string chunk(bytes, bytes + size);
  if (!chunk.starts_with(kExifHeader)) chunk.insert(0, kExifHeader);
  return ReadOrientation(chunk);
}

Bitmap Upright(Bitmap stored, int orientation) {
  if (orientation < 2 || orientation > 8) return stored;
  const bool transposes = orientation >= 5;
  const bool mirrors_x = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool mirrors_y =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Bitmap upright = transposes ? BlankBitmap(stored.height, stored.width)
                              : BlankBitmap(stored.width, stored.height);
  for (int y = 0; y < stored.height; ++y) {
    const int v = mirrors_y ? stored.height - 1 - y : y;
    for (int x = 0; x < stored.width; ++x) {
      const int u = mirrors_x ? stored.width - 1 - x : x;
      std::memcpy(transposes ? upright.At(v, u) : upright.At(u, v), stored.At(x, y), 3);
    }
  }
  return upright;
}

// libpng's error handler must not return. It throws, and the owners here free what libpng holds.
Bitmap DecodePng(std::string_view file, const PixelGate& gate) {
  png_infop info = nullptr;
  const auto owner =
      Own(png_create_read_struct(
              PNG_LIBPNG_VER_STRING, nullptr,
              [](png_structp, const char* problem) { FailBroken("PNG", problem); },
              [](png_structp, const char*) {}),
          [&info](png_structp png) { png_destroy_read_struct(&png, &info, nullptr); });
  png_structp png = owner.get();
  info = png_create_info_struct(png);
  if (info == nullptr) throw std::bad_alloc();
  png_set_read_fn(png, &file, [](png_structp reader, png_bytep out, size_t size) {
    auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(reader));
    if (size > rest.size()) FailBroken("PNG", "the file is cut short");
    std::memcpy(out, rest.data(), size);
    rest.remove_prefix(size);
  });
  // Compressed texts and profiles could take far longer than the pixels.
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, BytesOf("iCCP\0iTXt\0zTXt\0"sv), 3);
  png_read_info(png, info);
  Bitmap bitmap =
      AdmitBitmap(png_get_image_width(png, info), png_get_image_height(png, info), gate);
  png_set_expand(png);
  png_set_strip_16(png);
  png_set_strip_alpha(png);
  png_set_gray_to_rgb(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  if (png_get_rowbytes(png, info) != size_t{3} * bitmap.width) FailBroken("PNG", "it is not RGB");
  for (int pass = 0; pass < passes; ++pass) {
    for (int y = 0; y < bitmap.height; ++y) png_read_row(png, bitmap.At(0, y), nullptr);
  }
  png_read_end(png, info);
  png_uint_32 size = 0;
  png_bytep exif = nullptr;
  if (png_get_eXIf_1(png, info, &size, &exif) == 0) return bitmap;
  return Upright(std::move(bitmap), ReadOrientationChunk(exif, size));
}

Bitmap DecodeJpeg(std::string_view file, const PixelGate& gate) {
  const auto jpeg = Own(tjInitDecompress(), tjDestroy);
  if (jpeg == nullptr) throw std::bad_alloc();
  // Cameras leave stray bytes that only cause warnings. Missing data causes one too.
  const auto check = [&](int status) {
    if (status == 0) return;
    const std::string_view problem = tjGetErrorStr2(jpeg.get());
    if (tjGetErrorCode(jpeg.get()) != TJERR_WARNING ||
        problem.find("remature end") != std::string_view::npos) {
      FailBroken("JPEG", problem);
    }
  };
  int width = 0, height = 0, subsampling = 0, colours = 0;
  check(tjDecompressHeader3(jpeg.get(), BytesOf(file), file.size(), &width, &height, &subsampling,
                            &colours));
  if (width == 0) FailBroken("JPEG", "it has no frame");
  Bitmap bitmap = AdmitBitmap(width, height, gate);
  const auto decode = [&](std::vector<uint8_t>& out, TJPF format) {
    check(tjDecompress2(jpeg.get(), BytesOf(file), file.size(), out.data(), width, 0, height,
                        format, TJFLAG_ACCURATEDCT | TJFLAG_LIMITSCANS));
  };
  if (colours == TJCS_CMYK || colours == TJCS_YCCK) {
    std::vector<uint8_t> inks(size_t{4} * width * height);  // Inverted, as Adobe stores them.
    decode(inks, TJPF_CMYK);
    for (size_t i = 0; i < bitmap.pixels.size(); ++i) {
      const uint8_t* ink = &inks[i / 3 * 4];
      bitmap.pixels[i] = (ink[i % 3] * ink[3] + 127) / 255;
    }
  } else {
    decode(bitmap.pixels, TJPF_RGB);
  }
  return Upright(std::move(bitmap), ReadOrientation(file));
}

// The decoder of animations reads still images too.
Bitmap DecodeWebp(std::string_view file, const PixelGate& gate) {
  const WebPData data = {BytesOf(file), file.size()};
  const auto chunks = Own(WebPDemux(&data), WebPDemuxDelete);
  if (chunks == nullptr) FailBroken("WebP", "the file is malformed or cut short");
  Bitmap bitmap = AdmitBitmap(WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH),
                              WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT), gate);
  const auto decoder = Own(WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  uint8_t* rgba = nullptr;
  int time_ms = 0;
  if (decoder == nullptr || WebPAnimDecoderGetNext(decoder.get(), &rgba, &time_ms) == 0) {
    FailBroken("WebP", "its first frame cannot be decoded");
  }
  for (size_t i = 0; i < bitmap.pixels.size() / 3; ++i) {
    std::memcpy(&bitmap.pixels[3 * i], rgba + 4 * i, 3);
  }
  WebPChunkIterator exif = {};
  if (WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif) == 0) return bitmap;
  const int orientation = ReadOrientationChunk(exif.chunk.bytes, exif.chunk.size);
  WebPDemuxReleaseChunkIterator(&exif);
  return Upright(std::move(bitmap), orientation);
}

void CheckGif(bool succeeded, int error) {
  if (succeeded) return;
  const char* problem = GifErrorString(error);
  FailBroken("GIF", problem != nullptr ? problem : "it cannot be decoded");
}

void SeekFirstGifFrame(GifFileType& gif) {
  const auto check = [&](int status) { CheckGif(status == GIF_OK, gif.Error); };
  for (GifRecordType record = UNDEFINED_RECORD_TYPE; record != IMAGE_DESC_RECORD_TYPE;) {
    check(DGifGetRecordType(&gif, &record));
    if (record == TERMINATE_RECORD_TYPE) FailBroken("GIF", "it has no frame");
    if (record != EXTENSION_RECORD_TYPE) continue;
    int code = 0;
    GifByteType* block = nullptr;
    check(DGifGetExtension(&gif, &code, &block));
    while (block != nullptr) check(DGifGetExtensionNext(&gif, &block));
  }
  check(DGifGetImageDesc(&gif));
}

Bitmap DecodeGif(std::string_view file, const PixelGate& gate) {
  const auto read = [](GifFileType* reader, GifByteType* out, int size) {
    auto& rest = *static_cast<std::string_view*>(reader->UserData);
    const size_t count = rest.copy(reinterpret_cast<char*>(out), size);
    rest.remove_prefix(count);
    return static_cast<int>(count);
  };
  int error = 0;
  const auto gif =
      Own(DGifOpen(&file, read, &error), [](GifFileType* open) { DGifCloseFile(open, nullptr); });
  CheckGif(gif != nullptr, error);
  SeekFirstGifFrame(*gif);
  const GifImageDesc& frame = gif->Image;
  const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : gif->SColorMap;
  if (palette == nullptr || frame.Width < 1 || frame.Height < 1) {
    FailBroken("GIF", "its first frame is empty or has no palette");
  }
  Bitmap bitmap = AdmitBitmap(std::max(gif->SWidth, frame.Left + frame.Width),
                              std::max(gif->SHeight, frame.Top + frame.Height), gate);
  std::vector<GifPixelType> line(frame.Width);
  const auto read_lines = [&](int first, int step) {
    for (int y = first; y < frame.Height; y += step) {
      const int status = DGifGetLine(gif.get(), line.data(), frame.Width);
      CheckGif(status == GIF_OK, gif->Error);
      for (int x = 0; x < frame.Width; ++x) {
        if (line[x] >= palette->ColorCount) continue;
        const auto [red, green, blue] = palette->Colors[line[x]];
        std::ranges::copy(std::array{red, green, blue}, bitmap.At(frame.Left + x, frame.Top + y));
      }
    }
  };
  if (frame.Interlace) {
    read_lines(0, 8);
    for (const int step : {8, 4, 2}) read_lines(step / 2, step);
  } else {
    read_lines(0, 1);
  }
  return bitmap;
}

}  // namespace

std::string DecodeBase64(std::string_view text) {
  std::string digits;
  digits.reserve(text.size() + 3);
  for (const char digit : text) {
    if (digit == '=' || digit == ' ' || digit == '\t' || digit == '\r' || digit == '\n') continue;
    digits += digit == '-' ? '+' : digit == '_' ? '/' : digit;
  }
  const size_t size = digits.size() * 3 / 4;
  digits.append((4 - digits.size() % 4) % 4, 'A');
  std::string bytes(digits.size() / 4 * 3, '\0');
  if (EVP_DecodeBlock(reinterpret_cast<uint8_t*>(bytes.data()), BytesOf(digits),
                      static_cast<int>(digits.size())) < 0) {
    Fail(ErrorCode::kInvalidArgument, "the image's data is not base64");
  }
  bytes.resize(size);
  return bytes;
}

Bitmap DecodeImage(std::string_view file, const PixelGate& gate) {
  if (file.starts_with("\x89PNG")) return DecodePng(file, gate);
  if (file.starts_with("\xFF\xD8\xFF")) return DecodeJpeg(file, gate);
  if (file.starts_with("GIF8")) return DecodeGif(file, gate);
  if (file.size() >= 12 && file.starts_with("RIFF") && file.substr(8, 4) == "WEBP") {
    return DecodeWebp(file, gate);
  }
  Fail(ErrorCode::kInvalidArgument, "the image is not a PNG, JPEG, WebP or GIF file");
}

}  // namespace hadal
