// How a protocol spells the event stream of a generation.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "server/api_error.h"
#include "server/generation.h"
#include "server/request_json.h"

namespace hadal {

// One writer serves one request. It is asked either for Whole, or for the server-sent events of
// Open, each Update, and Close or Failure.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  virtual Json Whole(std::span<const Choice> choices) = 0;

  virtual std::string Open(std::span<const Choice> /*choices*/) { return ""; }
  virtual std::string Update(const Choice& choice, const ChoiceUpdate& update) = 0;
  virtual std::string Close(std::span<const Choice> choices) = 0;
  virtual std::string Failure(const ApiError& error);
  virtual std::string Heartbeat() const { return ": keep-alive\n\n"; }

  // The name under which a choice can be aborted, if it has one.
  virtual std::string IdOf(const Choice& /*choice*/) const { return ""; }
};

// For protocols that stream one reply as a series of blocks, each opened, extended and closed.
class BlockWriter : public ReplyWriter {
 public:
  std::string Update(const Choice& choice, const ChoiceUpdate& update) final;

 private:
  // Blocks are the choice's parts, and `index` is a place in Choice::parts.
  virtual std::string OpenBlock(const Choice& choice, int index) = 0;
  virtual std::string ExtendBlock(const Choice& choice, int index, const std::string& text) = 0;
  virtual std::string CloseBlock(const Choice& choice, int index) = 0;
};

inline constexpr std::string_view kDoneEvent = "data: [DONE]\n\n";

std::string DataEvent(const Json& data);
// An event named after the "type" member of `data`.
std::string TypedEvent(const Json& data);

// The `rid` by which a client names a request. Empty if it is absent.
std::string ReadRequestId(const Field& rid);

// What a route makes of a request for text.
struct GenerationCall {
  GenerationRequest request;
  std::unique_ptr<ReplyWriter> writer;
  bool stream = false;
};

}  // namespace hadal
