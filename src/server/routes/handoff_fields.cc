#include "server/routes/handoff_fields.h"

#include <charconv>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

namespace hadal {
namespace {

constexpr size_t kMaxHostBytes = 255;

// Gives the route's reply whole, since routers read it only for these members.
class PrefillWriter final : public ReplyWriter {
 public:
  PrefillWriter(std::unique_ptr<ReplyWriter> inner, Json params)
      : inner_(std::move(inner)), params_(std::move(params)) {}

  Json Whole(std::span<const Choice> choices) override {
    Json reply = inner_->Whole(choices);
    if (!reply.is_object()) return {{"choices", std::move(reply)}, {"kv_transfer_params", params_}};
    // sglang-router puts these before the decode server's, which has them all.
    if (reply.contains("meta_info")) reply["meta_info"].erase("input_token_logprobs");
    reply["kv_transfer_params"] = params_;
    return reply;
  }

  std::string Update(const Choice& choice, const ChoiceUpdate& update) override {
    return inner_->Update(choice, update);
  }
  std::string Close(std::span<const Choice> choices) override { return inner_->Close(choices); }
  std::string IdOf(const Choice& choice) const override { return inner_->IdOf(choice); }

 private:
  std::unique_ptr<ReplyWriter> inner_;
  Json params_;
};

// A batch has a list of each, but goes to one pair of servers.
Field FirstOfBatch(const Field& field) { return field.IsArray() ? field.Front() : field; }

void ReadPrefillAddress(const Field& host, const Field& port, Handoff& handoff) {
  std::string name = host.Required().String();
  if (name.starts_with('[') && name.ends_with(']')) name = name.substr(1, name.size() - 2);
  if (name.empty() || name.size() > kMaxHostBytes) host.Expected("a host's name or address");
  handoff.prefill_host = std::move(name);
  handoff.prefill_port = port.Int(1, 65535).value_or(TransferOptions().bootstrap_port);
}

// A string, because a router may round a number of 64 bits.
uint64_t ReadRoomName(const Field& field) {
  const std::string text = field.Required().String();
  uint64_t room = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), room, 16);
  if (error != std::errc() || end != text.data() + text.size()) {
    field.Expected("what a Hadal prefill server answered");
  }
  return room;
}

void ReadPromptsOnly(const EngineInfo& info, const Handoff& handoff, GenerationCall& call) {
  GenerationRequest& request = call.request;
  request.samples_per_prompt = 1;
  request.settings.max_tokens = std::min(*request.settings.max_tokens, 1);
  request.settings.min_tokens = 0;
  request.settings.prompt_logprobs.reset();
  request.constraint.reset();
  request.unplanned_format.reset();
  call.stream = false;
  call.writer = std::make_unique<PrefillWriter>(
      std::move(call.writer), Json{{"do_remote_prefill", true},
                                   {"do_remote_decode", false},
                                   {"remote_host", info.bootstrap_host},
                                   {"remote_port", info.bootstrap_port},
                                   {"remote_request_id", fmt::format("{:016x}", handoff.room)}});
}

}  // namespace

void ReadHandoff(const Field& body, const EngineInfo& info, GenerationCall& call) {
  if (info.disaggregation_mode == DisaggregationMode::kNone) return;
  const bool prefills = info.disaggregation_mode == DisaggregationMode::kPrefill;
  const Field params = body["kv_transfer_params"];
  const Field room = FirstOfBatch(body["bootstrap_room"]);
  // Each router sets its own fields and passes the other's on, so those come from its client.
  if (room && !params.IsBlank()) params.Reject("cannot be used with bootstrap_room");

  Handoff handoff;
  if (room) {
    handoff.room = *room.Bits();
    ReadPrefillAddress(FirstOfBatch(body["bootstrap_host"]), FirstOfBatch(body["bootstrap_port"]),
                       handoff);
  } else if (params[prefills ? "do_remote_decode" : "do_remote_prefill"].Bool() != true) {
    return;
  } else if (prefills) {
    std::random_device random;
    handoff.room = uint64_t{random()} << 32 | random();
  } else {
    handoff.room = ReadRoomName(params["remote_request_id"]);
    handoff.prefill_has_answered = true;
    ReadPrefillAddress(params["remote_host"], params["remote_port"], handoff);
  }
  if (prefills) ReadPromptsOnly(info, handoff, call);
  call.request.settings.handoff = std::move(handoff);
}

}  // namespace hadal
