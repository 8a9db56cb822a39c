#include "server/http_listener.h"

#include <nlohmann/json.hpp>
#include <utility>

namespace hadal {
namespace {

// For the prompts' scores, and for all those of a reply that is not streamed. Each takes some
// hundred bytes while its JSON is made.
constexpr int64_t kMaxLogprobsAtOnce = 4 << 20;

void LimitLogprobs(int64_t count, std::string_view advice) {
  if (count <= kMaxLogprobsAtOnce) return;
  Fail(ErrorCode::kInvalidArgument, "the reply would hold over {} log-probabilities; {}",
       kMaxLogprobsAtOnce, advice);
}

int64_t CountPromptLogprobs(const GenerationRequest& request) {
  if (!request.settings.prompt_logprobs) return 0;
  int64_t num_tokens = 0;
  for (const Prompt& prompt : request.prompts) num_tokens += std::ssize(prompt.tokens);
  return num_tokens * request.samples_per_prompt * (1 + *request.settings.prompt_logprobs);
}

class HttpListener : public GenerationListener {
 public:
  HttpListener(GenerationCall& call, ErrorForm form, std::shared_ptr<HttpReply> reply,
               std::shared_ptr<RequestRecord> record)
      : writer_(std::move(call.writer)),
        stream_(call.stream),
        form_(form),
        reply_(std::move(reply)),
        record_(std::move(record)),
        logprobs_per_token_(call.request.settings.logprobs.value_or(-1) + 1),
        num_logprobs_(CountPromptLogprobs(call.request)) {
    LimitLogprobs(num_logprobs_, "score fewer prompts at once, or ask for fewer for each token");
  }

  void OnAccepted(std::span<const Choice> choices) override {
    record_->SetReplyId(writer_->IdOf(choices.front()));
    for (const Choice& choice : choices) record_->NoteChoice(choice);
    if (!stream_) return reply_->PadWhileWaiting();
    reply_->BeginStream(writer_->Heartbeat());
    stream_begun_ = true;
    reply_->Write(writer_->Open(choices));
  }

  void OnUpdate(const Choice& choice, const ChoiceUpdate& update) override {
    record_->NoteChoice(choice);
    if (stream_) return reply_->Write(writer_->Update(choice, update));
    num_logprobs_ += (choice.tokens.size() - update.first_token) * logprobs_per_token_;
    LimitLogprobs(num_logprobs_, "stream it, or ask for fewer");
  }

  // The record ends first, so that a client who has its reply finds it counted.
  void OnDone(std::span<const Choice> choices) override {
    std::string rest = stream_ ? writer_->Close(choices) : Dump(writer_->Whole(choices));
    record_->End(200);
    if (!stream_) return reply_->Send({.body = std::move(rest)});
    reply_->Write(std::move(rest));
    reply_->EndStream();
  }

  void OnError(const std::exception& cause) override {
    const ApiError error = ToApiError(cause);
    record_->End(error);
    if (!stream_begun_) return reply_->Send(ErrorResponse(error, form_));
    reply_->Write(writer_->Failure(error));
    reply_->EndStream();
  }

  std::string IdOf(const Choice& choice) const override { return writer_->IdOf(choice); }

 private:
  std::unique_ptr<ReplyWriter> writer_;
  bool stream_;
  ErrorForm form_;
  std::shared_ptr<HttpReply> reply_;
  std::shared_ptr<RequestRecord> record_;
  int logprobs_per_token_;
  int64_t num_logprobs_;
  bool stream_begun_ = false;
};

}  // namespace

std::unique_ptr<GenerationListener> MakeHttpListener(GenerationCall& call, ErrorForm form,
                                                     std::shared_ptr<HttpReply> reply,
                                                     std::shared_ptr<RequestRecord> record) {
  return std::make_unique<HttpListener>(call, form, std::move(reply), std::move(record));
}

}  // namespace hadal
