#include "server/reply_writer.h"

#include <nlohmann/json.hpp>

namespace hadal {
namespace {

constexpr size_t kMaxIdBytes = 256;

}  // namespace

std::string ReplyWriter::Failure(const ApiError& error) {
  return DataEvent(ErrorJson(error, ErrorForm::kOpenAi)).append(kDoneEvent);
}

std::string BlockWriter::Update(const Choice& choice, const ChoiceUpdate& update) {
  std::string events;
  for (const PartDelta& delta : update.deltas) {
    if (delta.opens && delta.part > 0) events += CloseBlock(choice, delta.part - 1);
    if (delta.opens) events += OpenBlock(choice, delta.part);
    if (!delta.text.empty()) events += ExtendBlock(choice, delta.part, delta.text);
  }
  if (choice.stop && !choice.parts.empty()) events += CloseBlock(choice, choice.parts.size() - 1);
  return events;
}

std::string DataEvent(const Json& data) { return "data: " + Dump(data) + "\n\n"; }

std::string TypedEvent(const Json& data) {
  return "event: " + data.at("type").get<std::string>() + "\n" + DataEvent(data);
}

std::string ReadRequestId(const Field& rid) {
  std::string id = rid.String();
  if (id.size() > kMaxIdBytes) rid.Reject(fmt::format("over {} bytes", kMaxIdBytes));
  return id;
}

}  // namespace hadal
