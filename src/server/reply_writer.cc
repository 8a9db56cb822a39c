#include "server/reply_writer.h"

#include <nlohmann/json.hpp>
#include <utility>

namespace hadal {
namespace {

constexpr size_t kMaxIdBytes = 256;

class HttpListener : public GenerationListener {
 public:
  HttpListener(GenerationCall& call, ErrorForm form, std::shared_ptr<HttpReply> reply)
      : writer_(std::move(call.writer)),
        stream_(call.stream),
        form_(form),
        reply_(std::move(reply)) {}

  void OnAccepted(std::span<const Choice> choices) override {
    if (!stream_) return reply_->PadWhileWaiting();
    reply_->BeginStream(writer_->Heartbeat());
    stream_begun_ = true;
    reply_->Write(writer_->Open(choices));
  }

  void OnUpdate(const Choice& choice, const ChoiceUpdate& update) override {
    if (stream_) reply_->Write(writer_->Update(choice, update));
  }

  void OnDone(std::span<const Choice> choices) override {
    if (!stream_) return reply_->Send({.body = Dump(writer_->Whole(choices))});
    reply_->Write(writer_->Close(choices));
    reply_->EndStream();
  }

  void OnError(const std::exception& error) override {
    if (!stream_begun_) return reply_->Send(ErrorResponse(ToApiError(error), form_));
    reply_->Write(writer_->Failure(ToApiError(error)));
    reply_->EndStream();
  }

  std::string IdOf(const Choice& choice) const override { return writer_->IdOf(choice); }

 private:
  std::unique_ptr<ReplyWriter> writer_;
  bool stream_;
  ErrorForm form_;
  std::shared_ptr<HttpReply> reply_;
  bool stream_begun_ = false;
};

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

std::unique_ptr<GenerationListener> MakeHttpListener(GenerationCall& call, ErrorForm form,
                                                     std::shared_ptr<HttpReply> reply) {
  return std::make_unique<HttpListener>(call, form, std::move(reply));
}

}  // namespace hadal
